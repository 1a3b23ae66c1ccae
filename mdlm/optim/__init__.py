"""Optimisers and learning-rate schedules. Any `torch.optim.Optimizer` can stand in for these."""

from mdlm.optim.adamw import AdamW
from mdlm.optim.average import WeightAverage
from mdlm.optim.groups import WholeMatrices, parameter_groups
from mdlm.optim.lr_schedules import WSD, Constant, Cosine, Linear, LRSchedule, TorchDiffSchedule
from mdlm.optim.muon import MuonAdamW, NorMuonAdamW

__all__ = [
    "WSD",
    "AdamW",
    "Constant",
    "Cosine",
    "LRSchedule",
    "Linear",
    "MuonAdamW",
    "NorMuonAdamW",
    "TorchDiffSchedule",
    "WeightAverage",
    "WholeMatrices",
    "parameter_groups",
]
