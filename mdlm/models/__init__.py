"""Networks. They are plain single-device PyTorch; `parallel/` shards and compiles them from outside."""

from mdlm.models.attention import Cache, Mask
from mdlm.models.denoiser import Denoiser, ParameterSpec, Projection, Role
from mdlm.models.image_transformer import ImageTransformer
from mdlm.models.local import LocalTransformer
from mdlm.models.transformer import Transformer

__all__ = [
    "Cache",
    "Denoiser",
    "ImageTransformer",
    "LocalTransformer",
    "Mask",
    "ParameterSpec",
    "Projection",
    "Role",
    "Transformer",
]
