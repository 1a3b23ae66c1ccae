"""The stored format of models and checkpoints, and saving, loading and resuming. Nothing is ever pickled."""
