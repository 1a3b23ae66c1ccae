"""What the trainer, the loss and the samplers need from a network."""

import enum
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from mdlm.batch import Bands
from mdlm.core import rng
from mdlm.errors import UserError
from mdlm.models.attention import Cache, Mask
from mdlm.vocabulary import Vocabulary

_ROWS_PER_STREAM = 256


class Role(enum.Enum):
    HIDDEN = "hidden"  # a matrix between two hidden states
    EMBEDDING = "embedding"  # a matrix with a row for each token: the embedding or the head
    VECTOR = "vector"  # a gain, a bias or a scalar
    CONDITIONING = "conditioning"  # a matrix that runs once a row, on its noise level


@dataclass(frozen=True)
class ParameterSpec:
    role: Role
    shape: tuple[int, ...]
    mean: float = 0.0
    std: float = 0.0
    parts: tuple[int, ...] = ()  # row counts of the matrices that are fused into a hidden one
    given: Callable[[], Tensor] | None = None  # makes the first rows, or all; any others are drawn

    def initial(self, seed: int, name: str, rows: range) -> Tensor:
        """Some rows of the initial value. They depend on the seed and the name, not on who holds the rest."""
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


class Projection(nn.Linear):
    """Several linear maps of one input, fused into one product. Muon still treats them one by one."""

    def __init__(
        self, inputs: int, parts: Sequence[int], init_scale: float = 1.0, bias: bool = False
    ) -> None:
        super().__init__(inputs, sum(parts), bias)
        self.parts = tuple(parts)
        self.init_scale = init_scale


class Denoiser(nn.Module, ABC):
    """Noised rows to hidden states. It owns the output matrix, but the loss applies it."""

    layers: nn.ModuleList  # the units that are sharded, compiled and recomputed
    reads_neighbours = False  # also outside attention, so that it can run only whole rows in their own order
    embedding_std = 0.02  # at the start, of the embedding and the head
    init_scale = 1.0  # a hidden matrix starts with a standard deviation of this over the root of its inputs
    # Set by a network that reads t. Its `forward` is then also given `time`: (rows,) masking rates in NumPy.
    bands: Bands | None = None
    specs_are_complete = (
        False  # True spares a user's class from being built whole, for its constructor's values
    )
    is_initialised = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.vocabulary = vocabulary

    @abstractmethod
    def forward(
        self,
        tokens: Tensor,  # (rows, length)
        positions: Tensor | None = None,  # (rows or 1, length)
        mask: Mask = None,
        caches: Sequence[Cache] | None = None,  # one for each layer
    ) -> Tensor:  # (rows, length, dim)
        ...

    def hidden_at(
        self, scored: Tensor, tokens: Tensor, positions: Tensor | None, mask: Mask, **conditioning: np.ndarray
    ) -> Tensor:
        """Return the hidden states, (n, dim), of n flat positions. An override may skip work at the others."""
        return self(tokens, positions, mask, **conditioning).flatten(0, 1).index_select(0, scored)

    @abstractmethod
    def head(self) -> Tensor:
        """The parameter whose row i scores token i. To tie it, return the embedding's weight."""

    @property
    def cacheable(self) -> bool:
        """Whether it can run a part of a row, with the keys and values of the rest from an earlier pass."""
        return not (self.reads_neighbours or self.bands)  # t changes the keys of clean tokens too

    def check_length(self, length: int) -> None:
        """Refuse rows of this length, if the network cannot run them."""

    def output_matrix(self) -> Tensor:
        """(classes, dim): the head without the mask's row."""
        size, mask_id = self.vocabulary.size, self.vocabulary.mask_id
        if mask_id >= size - 1:
            return self.head()[: self.vocabulary.outputs]
        return torch.cat([self.head()[:mask_id], self.head()[mask_id + 1 : size]])

    def logits(self, hidden: Tensor) -> Tensor:
        """(..., dim) to (..., vocabulary size) in float32. A mask id among the tokens gets -inf."""
        logits = nn.functional.linear(hidden, self.head()[: self.vocabulary.size]).float()
        if self.vocabulary.mask_is_token:
            logits[..., self.vocabulary.mask_id] = -math.inf
        return logits

    def specs(self) -> dict[str, ParameterSpec]:
        """The role and initial value of every parameter. Override it for kinds that are not known here."""
        if buffers := [name for name, _ in self.named_buffers()]:
            raise UserError(
                f"model: the buffer {buffers[0]} would be lost in sharding. Compute it in forward."
            )
        if len(list(self.parameters())) != len(list(self.named_parameters(remove_duplicate=False))):
            raise UserError("model: two modules share a parameter. To tie the head, return it from head().")
        return {name: self._spec(name, parameter) for name, parameter in self.named_parameters()}

    def _spec(self, name: str, parameter: Tensor) -> ParameterSpec:
        owner, _, leaf = name.rpartition(".")
        module, shape = self.get_submodule(owner), tuple(parameter.shape)
        if isinstance(module, nn.Embedding) or parameter is self.head():
            return ParameterSpec(Role.EMBEDDING, shape, std=self.embedding_std)
        if isinstance(module, nn.Linear) and leaf == "weight":
            std = self.init_scale * getattr(module, "init_scale", 1.0) / math.sqrt(shape[1])
            return ParameterSpec(Role.HIDDEN, shape, std=std, parts=getattr(module, "parts", shape[:1]))
        if len(shape) == 1:
            return ParameterSpec(Role.VECTOR, shape, mean=0.0 if leaf.endswith("bias") else 1.0)
        if not shape:
            raise UserError(f"model: the scalar parameter {name} cannot be sharded. Give it the shape (1,).")
        raise UserError(f"model: the parameter {name} has no role. Override specs() to give it one.")

    def flops_per_token(self, attended: float) -> float:
        """Forward and backward through the layers, for a token that sees `attended` keys (PaLM, appendix B)."""
        return 6 * self._hidden_weights + 12 * len(self.layers) * self.head().shape[1] * attended

    def head_flops(self) -> int:
        """Forward and backward through the head, for a scored token."""
        return 6 * self.vocabulary.outputs * self.head().shape[1]

    @functools.cached_property
    def _hidden_weights(self) -> int:
        return sum(math.prod(spec.shape) for spec in self.specs().values() if spec.role is Role.HIDDEN)

    def initialise(self, seed: int) -> None:
        """Give a whole, unsharded model its initial weights, unless its constructor has. Training calls an override."""
        if self.is_initialised:
            return
        with torch.no_grad():
            for name, spec in self.specs().items():
                self.get_parameter(name).copy_(spec.initial(seed, name, range(spec.shape[0])))
