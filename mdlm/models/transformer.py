"""The default network: a bidirectional pre-norm transformer with no time input."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import torch
from pydantic import Strict
from torch import Tensor, nn

from mdlm.diffusion import Factorization, NextToken, WholeRow
from mdlm.errors import Count, Positive, UserError
from mdlm.models.attention import (
    Cache,
    Mask,
    is_on_cpu,
    predecessors,
    rotary_angles,
    rotate,
    visible_neighbours,
)
from mdlm.models.denoiser import Denoiser, ParameterSpec, Role
from mdlm.models.layers import (
    Attention,
    Layer,
    LayerNorm,
    PlainMLP,
    RMSNorm,
    ShortConvolution,
    SwiGLU,
    head_size,
)
from mdlm.models.rope import RopeScaling
from mdlm.vocabulary import Vocabulary

_NEIGHBOUR_BIAS = 5 / 3  # its size beside that of the projection which it is added to
_TAP_STD = 0.3  # of a convolution's initial weights
_NORMS = {"rms": RMSNorm, "layer": LayerNorm}
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_tanh": functools.partial(nn.GELU, "tanh"),
    "relu": nn.ReLU,
}


class Transformer(Denoiser):
    """conf/model/shared/transformer.yaml explains the arguments."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        dim: Count,
        layers: Count,
        heads: Count,
        ff_dim: Count,
        kv_heads: Count | None = None,
        tied_head: bool = True,
        rope_theta: Positive | None = 10_000.0,
        norm_eps: Positive = 1e-6,
        embedding_std: Positive = Denoiser.embedding_std,
        init_scale: Positive = Denoiser.init_scale,
        head_dim: Count | None = None,
        qk_norm: bool = True,
        qkv_bias: bool = False,
        out_bias: bool = False,
        mlp_bias: bool = False,
        rope_scaling: RopeScaling | None = None,
        shift: bool = False,
        norm: Literal["rms", "layer"] = "rms",
        norm_gain: bool = True,
        norm_bias: bool = False,
        mlp: Literal["swiglu", "gelu", "gelu_tanh", "relu"] = "swiglu",
        learned_positions: Annotated[Count, Strict()] | None = None,  # strict, or `true` would pass as 1
        neighbour_init: bool = False,
        convolution_reach: Count | None = None,
        attention_every: Count = 1,
        output_bias: bool = False,
    ) -> None:
        super().__init__(vocabulary)
        self.heads = heads
        self.kv_heads = kv_heads or heads
        self.head_dim = head_size(dim, heads, head_dim, rotary=rope_theta is not None)
        if heads % self.kv_heads:
            raise UserError(f"model.kv_heads={kv_heads} must divide model.heads={heads}. Change one of them.")
        if rope_scaling and rope_theta is None:
            raise UserError(
                "model.rope_scaling stretches RoPE, and model.rope_theta=null turns it off. Drop one."
            )
        if output_bias and tied_head:
            raise UserError("model.output_bias needs a head of its own. Add model.tied_head=false.")
        self.ff_dim = ff_dim
        self.rope_theta = rope_theta
        self.rope_scaling = rope_scaling
        self.shift = shift
        self.embedding_std = embedding_std
        self.init_scale = init_scale
        self.neighbour_init = neighbour_init
        self.convolution_reach = convolution_reach
        self.attention_layers = range(min(attention_every, layers) // 2, layers, attention_every)
        out_scale = 1 / math.sqrt(2 * layers)  # keeps the residual stream's variance level with depth (GPT-2)
        make_norm = functools.partial(_NORMS[norm], dim, norm_eps, norm_gain, norm_bias)

        def make_layer(index: int) -> Layer:
            attention = None
            if index in self.attention_layers:
                attention = Attention(
                    dim, heads, self.kv_heads, self.head_dim, norm_eps, out_scale, qk_norm, qkv_bias, out_bias
                )
            convolution = ShortConvolution(dim, convolution_reach) if convolution_reach else None
            if mlp == "swiglu":
                return Layer(attention, convolution, SwiGLU(dim, ff_dim, out_scale, mlp_bias), make_norm)
            plain = PlainMLP(dim, ff_dim, out_scale, mlp_bias, _ACTIVATIONS[mlp]())
            return Layer(attention, convolution, plain, make_norm)

        self.embedding = nn.Embedding(vocabulary.inputs, dim)
        self.position_embedding = nn.Embedding(learned_positions, dim) if learned_positions else None
        self.layers = nn.ModuleList(make_layer(index) for index in range(layers))
        self.norm = make_norm()
        self.output = None if tied_head else nn.Linear(dim, vocabulary.size, output_bias)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.embedding(tokens).float()  # the residual stream is float32 at any precision
        return x if self.position_embedding is None else x + self.position_embedding(positions)

    def blocks(
        self,
        x: Tensor,
        positions: Tensor,
        mask: Mask,
        caches: Sequence[Cache] | None,
        indices: range,
        scored: Tensor | None = None,
    ) -> Tensor:
        """With `scored`, the last of these layers returns only those flat positions."""
        cos, sin = self.angles(positions)
        for_convolution = []
        if self.convolution_reach and mask is not None:
            for_convolution.append(visible_neighbours(x, self.convolution_reach, mask))
        for index in indices:
            cache = caches[index] if caches else None
            for_last = {"scored": scored} if scored is not None and index == indices[-1] else {}
            x = self.layers[index](x, cos, sin, mask, cache, *for_convolution, **for_last)
        return x

    def finish(self, x: Tensor) -> Tensor:
        return self.norm(x)

    def head(self) -> Tensor:
        return (self.output or self.embedding).weight

    def head_bias(self) -> Tensor | None:
        return self.output.bias if self.output else None

    def angles(self, positions: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
        if self.rope_theta is None:
            return None, None
        return rotary_angles(positions, self.head_dim, self.rope_theta, self.rope_scaling)

    def _residual_stream(
        self, tokens: Tensor, positions: Tensor, mask: Mask, caches: Sequence[Cache] | None
    ) -> Tensor:
        x = super()._residual_stream(tokens, positions, mask, caches)
        if self.shift:  # weights that were trained to predict the next token answer one position early
            x = x.take_along_dim(predecessors(positions.expand_as(tokens), mask)[..., None], dim=1)
        return x

    def _stream_at(
        self, scored: Tensor, tokens: Tensor, positions: Tensor, mask: Mask, caches: Sequence[Cache] | None
    ) -> Tensor:
        is_stock = type(self).blocks is Transformer.blocks and type(self.layers[-1]).forward is Layer.forward
        # In training a GPU replays recorded graphs, and the number of scored positions changes with every batch.
        needs_one_shape = torch.is_grad_enabled() and not is_on_cpu(tokens)
        if self.shift or needs_one_shape or not is_stock:
            return super()._stream_at(scored, tokens, positions, mask, caches)
        x = self.embed(tokens, positions)
        return self.blocks(x, positions, mask, caches, range(len(self.layers)), scored)

    @property
    def cacheable(self) -> bool:
        return super().cacheable and not self.convolution_reach

    def check_length(self, length: int) -> None:
        if self.position_embedding and length > (most := self.position_embedding.num_embeddings):
            raise UserError(
                f"Sequences of {length:,} tokens do not fit the table of model.learned_positions={most}. "
                f"Use sequences of at most {most:,} tokens, or train a model with a longer table."
            )

    def check_factorization(self, factorization: Factorization) -> None:
        if self.shift and isinstance(factorization, NextToken):
            raise UserError(
                "The autoregressive objective shifts the input already, so with model.shift=true each token would "
                "be predicted from two places back. Leave model.shift out."
            )
        if self.convolution_reach and not isinstance(factorization, WholeRow):
            raise UserError(
                f"The convolutions of model.convolution_reach={self.convolution_reach} need the whole sequence, and "
                "this objective samples it a part at a time. Set objective=mdlm, or choose another model."
            )

    def flops_per_token(self, attended: float) -> float:
        attention = 12 * len(self.attention_layers) * self.heads * self.head_dim * attended
        return self._matrix_flops + attention

    def _spec(self, name: str, parameter: Tensor) -> ParameterSpec:
        if name.endswith("convolution.taps"):
            return ParameterSpec(Role.VECTOR, tuple(parameter.shape), std=_TAP_STD)
        spec = super()._spec(name, parameter)
        if self.neighbour_init and self.rope_theta and name.endswith("attention.qkv.bias"):
            return dataclasses.replace(spec, given=functools.partial(self._neighbour_biases, self.rope_theta))
        return spec

    def _neighbour_biases(self, theta: float) -> Tensor:
        """Return query and key biases with which the heads attend to the positions -1, +1, -2, +2 and so on.

        All masked positions have the same query, so a new network cannot tell which tokens are near. Without
        these biases it predicts token frequencies for thousands of steps, until it finds that out.
        """
        head = torch.arange(self.heads)
        offsets = (head // 2 + 1) * (2 * (head % 2) - 1)
        cos, sin = rotary_angles(offsets[None], self.head_dim, theta, self.rope_scaling)
        # RoPE's fast pairs tell near positions apart, so they get most of the weight.
        weights = theta ** (-torch.arange(self.head_dim // 2) / self.head_dim)
        key = torch.cat([weights, torch.zeros_like(weights)])
        key *= _NEIGHBOUR_BIAS * self.init_scale / key.square().mean().sqrt()
        return torch.cat([rotate(key, cos, sin).flatten(), key.repeat(self.kv_heads)])
