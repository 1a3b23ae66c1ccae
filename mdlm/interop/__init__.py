"""Models from elsewhere and for elsewhere: the Hub, transformers, TorchDiff, and exports with their card."""
