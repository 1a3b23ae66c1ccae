"""Objectives: how clean sequences become noised ones, targets and loss weights. All of it runs on the host."""

from mdlm.diffusion.draw import Bell, Draw, Independent, Stratified, TimeSampling
from mdlm.diffusion.factorization import Blocks, Factorization, NextToken, WholeRow
from mdlm.diffusion.objectives import Annealed, Autoregressive, MaskedDiffusion, Objective
from mdlm.diffusion.schedules import Clipped, Cosine, Fixed, Geometric, Linear, Polynomial, Schedule
from mdlm.diffusion.tweaks import MaskFirst, RepeatNoise, SkipEnd, Truncate, Tweak, Tweaked
from mdlm.diffusion.weightings import Cart, Elbo, StepElbo, Unweighted, Weighting

__all__ = [
    "Annealed",
    "Autoregressive",
    "Bell",
    "Blocks",
    "Cart",
    "Clipped",
    "Cosine",
    "Draw",
    "Elbo",
    "Factorization",
    "Fixed",
    "Geometric",
    "Independent",
    "Linear",
    "MaskFirst",
    "MaskedDiffusion",
    "NextToken",
    "Objective",
    "Polynomial",
    "RepeatNoise",
    "Schedule",
    "SkipEnd",
    "StepElbo",
    "Stratified",
    "TimeSampling",
    "Truncate",
    "Tweak",
    "Tweaked",
    "Unweighted",
    "Weighting",
    "WholeRow",
]
