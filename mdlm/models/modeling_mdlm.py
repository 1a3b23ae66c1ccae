"""mdlm's default network for transformers. An export carries this file and rope.py, and needs no more of mdlm.

Shapes: B rows, L length, E head size.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import MaskedLMOutput

from .rope import RopeScaling


class MdlmConfig(PretrainedConfig):
    """`model`, `factorization`, `vocab_size`, `mask_id` and `context` come from config.json."""

    model_type = "mdlm"


@dataclass
class Shape:
    """The `model` entry of the config. A key that is not known here is an error."""

    _target_: str
    dim: int
    layers: int
    heads: int
    ff_dim: int
    kv_heads: int | None = None
    head_dim: int | None = None
    tied_head: bool = True
    rope_theta: float = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    norm_eps: float = 1e-6
    qk_norm: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    shift: bool = False
    embedding_std: float = 0.02  # these two mattered only at the start of training
    init_scale: float = 1.0

    @property
    def head_size(self) -> int:
        return self.head_dim or self.dim // self.heads


class Norm(nn.RMSNorm):
    """Computes in float32, and returns the weights' precision."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.normalized_shape, self.weight.float(), self.eps).to(
            self.weight.dtype
        )


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        size, kv_heads = shape.head_size, shape.kv_heads or shape.heads
        self.counts = [shape.heads, kv_heads, kv_heads]
        self.qkv = nn.Linear(shape.dim, sum(self.counts) * size, shape.qkv_bias)
        self.query_norm = Norm(size, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.key_norm = Norm(size, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.out = nn.Linear(shape.heads * size, shape.dim, shape.out_bias)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, sees: Tensor | None) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)

        q, k, v = self.qkv(x).unflatten(-1, (sum(self.counts), -1)).transpose(1, 2).split(self.counts, dim=1)
        q, k = rotated(self.query_norm(q)), rotated(self.key_norm(k))
        mixed = F.scaled_dot_product_attention(q, k, v, sees, enable_gqa=q.shape != k.shape)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm, self.attention = Norm(shape.dim, shape.norm_eps), Attention(shape)
        self.mlp_norm = Norm(shape.dim, shape.norm_eps)
        gate_up = nn.Linear(shape.dim, 2 * shape.ff_dim, shape.mlp_bias)
        self.mlp = nn.ModuleDict(
            {"gate_up": gate_up, "down": nn.Linear(shape.ff_dim, shape.dim, shape.mlp_bias)}
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, sees: Tensor | None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), cos, sin, sees)
        gate, up = self.mlp["gate_up"](self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.mlp["down"](F.silu(gate) * up)


class MdlmModel(PreTrainedModel):
    """`logits[:, i]` predicts token i. Put `config.mask_id` where a token is unknown."""

    config_class = MdlmConfig
    _no_split_modules = ("Layer",)

    def __init__(self, config: MdlmConfig) -> None:
        super().__init__(config)
        self.shape = shape = Shape(**config.model)
        kind = config.factorization["_target_"].rpartition(".")[2]
        self.next_token = kind == "NextToken"
        self.block_size = {
            "WholeRow": None,
            "NextToken": 1,
            "Blocks": config.factorization.get("block_size"),
        }[kind]
        self.embedding = nn.Embedding(max(config.vocab_size, config.mask_id + 1), shape.dim)
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = Norm(shape.dim, shape.norm_eps)
        self.output = None if shape.tied_head else nn.Linear(shape.dim, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embedding

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> MaskedLMOutput:
        """`attention_mask` is 0 at padding, on either side. `token_type_ids`, which some tokenizers add, is unused."""
        size, mask_id = self.config.vocab_size, self.config.mask_id
        real = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        positions = (real.long().cumsum(dim=1) - 1).clamp(min=0)
        sees = None if attention_mask is None else real.bool()[:, None, None, :]
        if self.block_size:
            block = positions[:, None] // self.block_size
            sees = real.bool()[:, None, None, :] & (block[:, :, None, :] <= block[..., None])
        if self.next_token:  # the input is shifted instead of the output, behind the mask as a start token
            input_ids = input_ids.roll(1, dims=1).masked_fill(positions == 0, mask_id)
        cos, sin = self._angles(positions)
        x = self.embedding(input_ids).float()
        for layer in self.layers:
            x = layer(x, cos, sin, sees)
        if self.shape.shift:  # the first token has no output before it, and takes its own
            x = x.where(positions[..., None] == 0, x.roll(1, dims=1))
        logits = F.linear(self.norm(x), (self.output or self.embedding).weight[:size]).float()
        if mask_id < size:
            logits[..., mask_id] = -torch.inf
        return MaskedLMOutput(logits=logits)

    def _angles(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """(B, L) to the cosines and sines, (B, 1, L, E/2)."""
        size, theta = self.shape.head_size, float(self.shape.rope_theta)
        frequencies, gain = theta ** (-torch.arange(0, size, 2, device=positions.device) / size), 1.0
        if self.shape.rope_scaling:
            scaling = RopeScaling(**self.shape.rope_scaling)
            frequencies, gain = scaling.applied(frequencies, theta), scaling.gain
        angles = positions[:, None, :, None] * frequencies
        return gain * angles.cos(), gain * angles.sin()
