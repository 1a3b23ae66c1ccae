"""What is stored on disk: models, checkpoints and run folders. Safetensors and JSON only, never a pickle."""
