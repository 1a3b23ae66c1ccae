"""Trains the arms of a multirun, each once, in a folder that follows from its settings."""
