"""Networks. They are plain single-device PyTorch; `parallel/` shards and compiles them from outside."""

from mdlm.models.attention import Cache, Mask
from mdlm.models.denoiser import Denoiser, ParameterSpec, Role
from mdlm.models.encoder import Encoder
from mdlm.models.image_transformer import ImageTransformer
from mdlm.models.layers import Projection
from mdlm.models.lora import LoRA, no_adapter
from mdlm.models.transformer import Transformer

__all__ = [
    "Cache",
    "Denoiser",
    "Encoder",
    "ImageTransformer",
    "LoRA",
    "Mask",
    "ParameterSpec",
    "Projection",
    "Role",
    "Transformer",
    "no_adapter",
]
