"""Measurements of a training step. They look on, and change nothing that is learned."""

from mdlm.core.callback import Step
from mdlm.diagnostics.diagnostic import Diagnostic
from mdlm.diagnostics.layers import LayerNorms
from mdlm.diagnostics.losses import LossBreakdown
from mdlm.diagnostics.profiling import MemorySnapshots, Traces
from mdlm.diagnostics.reconstruction import Reconstruction

__all__ = [
    "Diagnostic",
    "LayerNorms",
    "LossBreakdown",
    "MemorySnapshots",
    "Reconstruction",
    "Step",
    "Traces",
]
