"""Runs the arms of a multirun: each in a folder that follows from its settings, and none of them twice."""
