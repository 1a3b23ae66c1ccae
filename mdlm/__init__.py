"""Masked diffusion language models. `mdlm.fit` trains one, and `mdlm.load` opens one."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mdlm.lm import load
    from mdlm.training.fit import fit

__version__ = "0.2.0"
__all__ = ["fit", "load"]


def __getattr__(name: str) -> Any:
    # Resolved on first use, so that `--help` does not wait for torch.
    if name == "load":
        return importlib.import_module("mdlm.lm").load
    if name == "fit":
        return importlib.import_module("mdlm.training.fit").fit
    if name in ("data", "errors"):
        return importlib.import_module(f"mdlm.{name}")
    raise AttributeError(f"module 'mdlm' has no attribute {name!r}")
