"""Generation. A `Sampler` combines a pace (how many tokens), an order (which) and a cache (what is recomputed)."""

from mdlm.sampling.canvas import Canvas
from mdlm.sampling.network import Network
from mdlm.sampling.painter import Painter
from mdlm.sampling.sampler import Sampler
from mdlm.sampling.strategies import (
    Ancestral,
    Caching,
    Confidence,
    DualCache,
    Entropy,
    Even,
    ExactCache,
    Margin,
    Move,
    NoCache,
    Order,
    Pace,
    PrefixCache,
    Random,
    Remasking,
    Threshold,
)

__all__ = [
    "Ancestral",
    "Caching",
    "Canvas",
    "Confidence",
    "DualCache",
    "Entropy",
    "Even",
    "ExactCache",
    "Margin",
    "Move",
    "Network",
    "NoCache",
    "Order",
    "Pace",
    "Painter",
    "PrefixCache",
    "Random",
    "Remasking",
    "Sampler",
    "Threshold",
]
