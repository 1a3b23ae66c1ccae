"""mdlm's default network for transformers. An export carries it with the two files that it imports.

Shapes: B batch size, L sequence length, E head size.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import MaskedLMOutput

from .generation_mdlm import UnmaskingSampler
from .rope import RopeScaling

Angles = tuple[Tensor, Tensor] | None  # cosines and sines, (B, 1, L, E/2); None without RoPE


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def rotate(heads: Tensor, angles: Angles) -> Tensor:
    if angles is None:
        return heads
    cos, sin = angles
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


ACTIVATIONS: dict[str, Any] = {
    "swiglu": swiglu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class MdlmConfig(PretrainedConfig):
    """`model`, `factorization`, `vocab_size`, `mask_id` and `generation` come from config.json."""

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
    rope_theta: float | None = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    learned_positions: int | None = None
    norm: str = "rms"
    norm_gain: bool = True
    norm_bias: bool = False
    norm_eps: float = 1e-6
    mlp: str = "swiglu"
    qk_norm: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    output_bias: bool = False
    shift: bool = False
    embedding_std: float = 0.02  # these three mattered only at the start of training
    init_scale: float = 1.0
    neighbour_init: bool = False

    @property
    def head_size(self) -> int:
        return self.head_dim or self.dim // self.heads

    def make_norm(self) -> "Norm":
        return Norm(self.dim, self.norm_eps, self.norm, self.norm_gain, self.norm_bias)


class Norm(nn.Module):
    """Normalises in float32, whatever the precision of the input and weights."""

    def __init__(
        self, dim: int, eps: float, kind: str = "rms", gain: bool = True, bias: bool = False
    ) -> None:
        super().__init__()
        self.eps = eps
        self.kind = kind
        self.weight = nn.Parameter(torch.ones(dim)) if gain else None
        self.bias = nn.Parameter(torch.zeros(dim)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        kernel: Any = F.rms_norm if self.kind == "rms" else F.layer_norm
        weight = None if self.weight is None else self.weight.float()
        x = kernel(x.float(), x.shape[-1:], weight, eps=self.eps)
        return x if self.bias is None else x + self.bias


class Linear(nn.Linear):
    """Rounds its input to the weights' precision."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        size = shape.head_size
        kv_heads = shape.kv_heads or shape.heads
        self.counts = [shape.heads, kv_heads, kv_heads]
        self.qkv = Linear(shape.dim, sum(self.counts) * size, shape.qkv_bias)
        self.query_norm = Norm(size, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.key_norm = Norm(size, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.out = nn.Linear(shape.heads * size, shape.dim, shape.out_bias)

    def forward(self, x: Tensor, angles: Angles, mask: Tensor | None) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (sum(self.counts), -1)).transpose(1, 2).split(self.counts, dim=1)
        q = rotate(self.query_norm(q), angles).to(v.dtype)
        k = rotate(self.key_norm(k), angles).to(v.dtype)
        mixed = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape != k.shape)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm = shape.make_norm()
        self.attention = Attention(shape)
        self.mlp_norm = shape.make_norm()
        self.activation = ACTIVATIONS[shape.mlp]
        first, parts = ("gate_up", 2) if shape.mlp == "swiglu" else ("up", 1)
        up = Linear(shape.dim, parts * shape.ff_dim, shape.mlp_bias)
        self.mlp = nn.ModuleDict({first: up, "down": nn.Linear(shape.ff_dim, shape.dim, shape.mlp_bias)})

    def forward(self, x: Tensor, angles: Angles, mask: Tensor | None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), angles, mask)
        up, down = self.mlp.values()
        return x + down(self.activation(up(self.mlp_norm(x))))


class MdlmModel(UnmaskingSampler, PreTrainedModel):
    """`logits[:, i]` predicts token i. Put `config.mask_token_id` where a token is unknown."""

    config_class = MdlmConfig
    _no_split_modules = ("Layer",)

    def __init__(self, config: MdlmConfig) -> None:
        super().__init__(config)
        self.shape = shape = Shape(**config.model)
        kind = config.factorization["_target_"].rpartition(".")[2]
        self.next_token = kind == "NextToken"
        self.block_size = 1 if self.next_token else config.factorization.get("block_size")
        self.embedding = nn.Embedding(max(config.vocab_size, config.mask_id + 1), shape.dim)
        table = shape.learned_positions
        self.position_embedding = nn.Embedding(table, shape.dim) if table else None
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = shape.make_norm()
        self.output = None if shape.tied_head else nn.Linear(shape.dim, config.vocab_size, shape.output_bias)
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embedding

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **unused: Any,
    ) -> Any:
        """`attention_mask` is 0 at padding, on either side. `labels` give the mean loss of those that are not -100."""
        x = (self.embedding(input_ids) if inputs_embeds is None else inputs_embeds).float()
        real = x.new_ones(x.shape[:2]) if attention_mask is None else attention_mask
        positions = (real.long().cumsum(dim=1) - 1).clamp(min=0) if position_ids is None else position_ids
        mask = None if attention_mask is None else real.bool()[:, None, None, :]
        if self.block_size:
            block = positions[:, None] // self.block_size
            mask = real.bool()[:, None, None, :] & (block[:, :, None, :] <= block[..., None])
        if self.next_token:  # the input is shifted instead of the output, behind the mask as a start token
            x = x.roll(1, dims=1).where(positions[..., None] > 0, self.embedding.weight[self.config.mask_id])
        x = self._add_positions(x, positions)
        angles = self._angles(positions)
        hidden_states = []
        for layer in self.layers:
            hidden_states += [x] if output_hidden_states else []
            x = layer(x, angles, mask)
        if self.shape.shift:  # the first token has no output before it, and takes its own
            x = x.where(positions[..., None] == 0, x.roll(1, dims=1))
        x = self.norm(x)
        logits = self._logits(x)
        output = MaskedLMOutput(
            loss=None if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
            logits=logits,
            hidden_states=(*hidden_states, x) if output_hidden_states else None,
        )
        return output.to_tuple() if return_dict is False else output

    def _logits(self, x: Tensor) -> Tensor:
        head = (self.output or self.embedding).weight[: self.config.vocab_size]
        logits = F.linear(x.to(head.dtype), head, self.output.bias if self.output else None).float()
        if self.config.mask_id < self.config.vocab_size:
            logits[..., self.config.mask_id] = -torch.inf
        return logits

    def _add_positions(self, x: Tensor, positions: Tensor) -> Tensor:
        if self.position_embedding is None:
            return x
        if positions.max() >= (most := self.position_embedding.num_embeddings):
            raise ValueError(
                f"This model has learned {most} positions. Give it sequences of at most that length."
            )
        return x + self.position_embedding(positions)

    def _angles(self, positions: Tensor) -> Angles:
        if self.shape.rope_theta is None:
            return None
        size = self.shape.head_size
        theta = float(self.shape.rope_theta)
        frequencies = theta ** (-torch.arange(0, size, 2, device=positions.device) / size)
        gain = 1.0
        if self.shape.rope_scaling:
            scaling = RopeScaling(**self.shape.rope_scaling)
            frequencies = scaling.applied(frequencies, theta)
            gain = scaling.gain
        angles = positions[:, None, :, None] * frequencies
        return gain * angles.cos(), gain * angles.sin()
