"""Generation. A `Sampler` combines a pace (how many), an order (which) and a cache (what is recomputed)."""

from mdlm.sampling.caches import Caching, DualCache, ExactCache, NoCache, PrefixCache
from mdlm.sampling.canvas import Canvas
from mdlm.sampling.network import Network
from mdlm.sampling.orders import Confidence, Entropy, Margin, Order, Random
from mdlm.sampling.paces import Ancestral, Even, Move, Pace, Remasking, Threshold
from mdlm.sampling.painter import Painter
from mdlm.sampling.sampler import Sampler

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
