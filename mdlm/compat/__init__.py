"""TorchDiff's commands. `train` and `sample` only translate flags, then become the `mdlm` command they print."""
