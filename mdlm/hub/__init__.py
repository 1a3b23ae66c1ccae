"""A run's copy in a model repo on the Hugging Face Hub: uploading it, and continuing from it."""
