"""TorchDiff's commands. `train` and `sample` only translate flags, then run the `mdlm` command they print."""
