"""What the trainer, the loss and the samplers need from a network. Shapes: B batch, L length, D width."""

import enum
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from mdlm.core import rng
from mdlm.diffusion import Factorization, Objective
from mdlm.diffusion.mask_count import MaskCountSampler
from mdlm.errors import UserError
from mdlm.models.attention import Cache, Mask
from mdlm.models.lora import FACTORS
from mdlm.vocabulary import Vocabulary

_ROWS_PER_STREAM = 256
_FEW_TOKENS = 16  # for these, MKL is up to three times as fast with the vocabulary as the outer dimension


class Role(enum.Enum):
    HIDDEN = "hidden"  # a matrix between two hidden states
    EMBEDDING = "embedding"  # a matrix with a row for each token: the embedding or the head
    VECTOR = "vector"  # a gain, a bias or a scalar
    CONDITIONING = "conditioning"  # a matrix that runs once a sequence, on its masking rate


@dataclass(frozen=True)
class ParameterSpec:
    role: Role
    shape: tuple[int, ...]
    mean: float = 0.0
    std: float = 0.0
    parts: tuple[int, ...] = ()  # row counts of the matrices that are fused into a hidden one
    given: Callable[[], Tensor] | None = None  # makes the first rows, or all; any others are drawn

    def initial(self, seed: int, name: str, rows: range) -> Tensor:
        """Return some rows of the initial value. They depend on the seed and the name, and not on the sharding."""
        if self.given is None:
            return self._drawn(seed, name, rows)
        given = self.given()[rows.start : rows.stop]
        return torch.cat([given, self._drawn(seed, name, rows[len(given) :])])

    def _drawn(self, seed: int, name: str, rows: range) -> Tensor:
        if not self.std or not rows:
            return torch.full((len(rows), *self.shape[1:]), self.mean)
        first, last = rows.start // _ROWS_PER_STREAM, (rows.stop - 1) // _ROWS_PER_STREAM
        shape = (_ROWS_PER_STREAM, *self.shape[1:])
        streams = (rng.generator(seed, f"init {name}", index) for index in range(first, last + 1))
        normal = np.concatenate([stream.standard_normal(shape, np.float32) for stream in streams])
        normal = normal[rows.start - first * _ROWS_PER_STREAM :][: len(rows)]
        return torch.from_numpy(normal).mul_(self.std).add_(self.mean)


class Denoiser(nn.Module, ABC):
    """Maps noised sequences to hidden states. It owns the output matrix, but the loss applies it.

    A subclass has `layers` and `head`, and defines either `embed`, `blocks` and `finish`, or `forward` itself.
    """

    layers: nn.ModuleList  # the units that are sharded, compiled and recomputed
    # These methods are only declared here, since a definition would hide a subclass's module of the same name.
    # (tokens, positions) to the residual stream, (B, L, D)
    embed: Callable[[Tensor, Tensor], Tensor]
    # (stream, positions, mask, caches, indices) to the stream after the layers with those indices
    blocks: Callable[[Tensor, Tensor, Mask, Sequence[Cache] | None, range], Tensor]
    # the stream at any positions, (..., D), to what the head reads
    finish: Callable[[Tensor], Tensor]

    embedding_std = 0.02  # at the start, of the embedding and the head
    init_scale = 1.0  # a hidden matrix starts with a standard deviation of this over the root of its inputs
    specs_are_complete = False  # True spares a user's class from being built whole for its initial values
    is_initialised = False
    # If True, `forward` also takes `time`, (B,) masking rates in NumPy. In training and validation they come from
    # what `adapt_objective` and `mask_count_sampler` return.
    reads_time = False
    isolates_segments = (
        True  # False: its mask can only hide padding at the end, so sequences cannot be packed
    )
    load_warning: str | None = None  # what to tell whoever opens these weights

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.vocabulary = vocabulary

    def forward(
        self,
        tokens: Tensor,  # (B, L)
        positions: Tensor | None = None,  # (B or 1, L)
        mask: Mask = None,
        caches: Sequence[Cache] | None = None,  # one for each layer
    ) -> Tensor:  # (B, L, D)
        return self.finish(self._residual_stream(tokens, positions_of(tokens, positions), mask, caches))

    def hidden_at(
        self,
        scored: Tensor,
        tokens: Tensor,
        positions: Tensor | None,
        mask: Mask,
        caches: Sequence[Cache] | None = None,
        **conditioning: np.ndarray,
    ) -> Tensor:
        """Return the hidden states, (n, D), of n flat positions. Where it can, it skips the others' last steps."""
        if type(self).forward is not Denoiser.forward or self._forward_hooks or self._forward_pre_hooks:
            inputs = (tokens, positions, mask, caches) if caches else (tokens, positions, mask)
            return self(*inputs, **conditioning).flatten(0, 1).index_select(0, scored)
        return self.finish(self._stream_at(scored, tokens, positions_of(tokens, positions), mask, caches))

    def _stream_at(
        self, scored: Tensor, tokens: Tensor, positions: Tensor, mask: Mask, caches: Sequence[Cache] | None
    ) -> Tensor:
        return self._residual_stream(tokens, positions, mask, caches).flatten(0, 1).index_select(0, scored)

    def _residual_stream(
        self, tokens: Tensor, positions: Tensor, mask: Mask, caches: Sequence[Cache] | None
    ) -> Tensor:
        return self.blocks(self.embed(tokens, positions), positions, mask, caches, range(len(self.layers)))

    @abstractmethod
    def head(self) -> Tensor:
        """Return the parameter whose row i scores token i. To tie it, return the embedding's weight."""

    def head_bias(self) -> Tensor | None:
        """Return the parameter that is added to the logits, if there is one."""
        return None

    def output_matrix(self) -> Tensor:
        """Return the head without the mask's row, (classes, D)."""
        return self.without_mask_row(self.head())

    def without_mask_row(self, by_token: Tensor) -> Tensor:
        size = self.vocabulary.size
        mask_id = self.vocabulary.mask_id
        if mask_id >= size - 1:
            return by_token[: self.vocabulary.outputs]
        return torch.cat([by_token[:mask_id], by_token[mask_id + 1 : size]])

    def logits(self, hidden: Tensor) -> Tensor:
        """Return float32 logits, (..., vocabulary size). A mask id among the tokens gets -inf."""
        head = self.head()[: self.vocabulary.size]
        if hidden.is_cpu and hidden.ndim == 2 and len(hidden) <= _FEW_TOKENS and self.head_bias() is None:
            logits = (head @ hidden.T).T.contiguous().float()
        else:
            logits = nn.functional.linear(hidden, head, self.head_bias()).float()
        if self.vocabulary.mask_is_token:
            logits[..., self.vocabulary.mask_id] = -math.inf
        return logits

    @property
    def cacheable(self) -> bool:
        """Whether it can run a part of a sequence, with the keys and values of the rest from a cache."""
        return not self.reads_time  # t changes the keys of clean tokens too

    def check_length(self, length: int) -> None:
        """Refuse a sequence length that the network cannot run."""

    def check_factorization(self, factorization: Factorization) -> None:
        """Refuse a factorization under which the network would be wrong."""

    def adapt_objective(self, objective: Objective) -> Objective:
        """Return the training objective as this network needs it, or refuse it."""
        self.check_factorization(objective.factorization)
        return objective

    def mask_count_sampler(self, factorization: Factorization, draws: int, seed: int) -> MaskCountSampler:
        """Return what masks sequences for an estimate of this network's NELBO."""
        return MaskCountSampler(factorization, draws, seed)

    def specs(self) -> dict[str, ParameterSpec]:
        """Return the role and initial value of every parameter. Override it for kinds that are not known here."""
        has_parts = all(hasattr(self, name) for name in ("embed", "blocks", "finish"))
        if type(self).forward is Denoiser.forward and not has_parts:
            raise UserError(
                f"model: {type(self).__name__} lacks forward. Define it, or embed, blocks and finish."
            )
        if buffers := [name for name, _ in self.named_buffers()]:
            raise UserError(
                f"model: the buffer {buffers[0]} would be lost in sharding. Compute it in forward."
            )
        if len(list(self.parameters())) != len(list(self.named_parameters(remove_duplicate=False))):
            raise UserError("model: two modules share a parameter. To tie the head, return it from head().")
        return {name: self._spec(name, parameter) for name, parameter in self.named_parameters()}

    def _spec(self, name: str, parameter: Tensor) -> ParameterSpec:
        owner, _, leaf = name.rpartition(".")
        module = self.get_submodule(owner)
        shape = tuple(parameter.shape)
        if isinstance(module, nn.Embedding) or parameter is self.head():
            return ParameterSpec(Role.EMBEDDING, shape, std=self.embedding_std)
        if leaf in FACTORS:  # as in PEFT: B starts at 0, so that the model starts as its base
            std = 1 / math.sqrt(3 * shape[1]) if leaf == "lora_a" else 0.0
            return ParameterSpec(Role.HIDDEN, shape, std=std, parts=shape[:1])
        if isinstance(module, nn.Linear) and leaf == "weight":
            std = self.init_scale * getattr(module, "init_scale", 1.0) / math.sqrt(shape[1])
            return ParameterSpec(Role.HIDDEN, shape, std=std, parts=getattr(module, "parts", shape[:1]))
        if len(shape) == 1:
            return ParameterSpec(Role.VECTOR, shape, mean=0.0 if leaf.endswith("bias") else 1.0)
        if not shape:
            raise UserError(f"model: the scalar parameter {name} cannot be sharded. Give it the shape (1,).")
        raise UserError(f"model: the parameter {name} has no role. Override specs() to give it one.")

    def initialise(self, seed: int) -> None:
        """Give a whole, unsharded model its initial weights, unless its constructor has. Training calls an override."""
        if self.is_initialised:
            return
        with torch.no_grad():
            for name, spec in self.specs().items():
                self.get_parameter(name).copy_(spec.initial(seed, name, range(spec.shape[0])))

    def round_matrices(self, dtype: torch.dtype) -> None:
        """Keep the layers' linear modules in the precision of the products. That halves them, and changes no result."""
        for linear in self.layers.modules():
            if isinstance(linear, nn.Linear):  # `linear.to` cannot swap the fake tensors of a dry run
                linear.load_state_dict(
                    {name: p.to(dtype) for name, p in linear.state_dict().items()}, assign=True
                )

    def flops_per_token(self, attended: float) -> float:
        """Return the layers' forward and backward FLOPs for a token that sees `attended` keys (PaLM, appendix B)."""
        return self._matrix_flops + 12 * len(self.layers) * self.head().shape[1] * attended

    def head_flops(self) -> int:
        """Return the head's forward and backward FLOPs for a scored token."""
        return _flops_per_weight(self.head()) * self.vocabulary.outputs * self.head().shape[1]

    @functools.cached_property
    def _matrix_flops(self) -> int:
        matrices = [
            self.get_parameter(name) for name, spec in self.specs().items() if spec.role is Role.HIDDEN
        ]
        return sum(_flops_per_weight(matrix) * matrix.numel() for matrix in matrices)


def _flops_per_weight(matrix: Tensor) -> int:
    """A frozen matrix takes two products in place of three, since it needs no gradient of its own."""
    return 6 if matrix.requires_grad else 4


def positions_of(tokens: Tensor, positions: Tensor | None) -> Tensor:
    """Return `positions`, which by default count from 0."""
    return torch.arange(tokens.shape[1], device=tokens.device)[None] if positions is None else positions
