"""The safetensors files of a model that transformers saved, read one tensor at a time."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from mdlm.checkpoint.model import WEIGHT_INDEX, WEIGHTS
from mdlm.checkpoint.tensors import FETCH_AGAIN, check_shapes, shapes_of
from mdlm.core.outputs import read_json
from mdlm.errors import UserError
from mdlm.interop import adaln
from mdlm.interop.families import Architecture
from mdlm.models import Denoiser

_EMBEDDING = "embedding.weight"
_HEAD = "output.weight"


class TheirWeights:
    """Names lose the family's prefix, which a model that was saved without its head lacks."""

    def __init__(self, path: Path, architecture: Architecture) -> None:
        self.path = path
        self.family = architecture.family
        self.embedding_rows = architecture.embedding_rows
        self.places: dict[str, tuple[Path, str]] = {}  # the file, and the full name
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.read: Callable[[str], Tensor] = self._read
        for file in weight_files(path):
            self._index(file)
        if self.family.adaln:
            self._fold()

    def check(self, model: Denoiser) -> None:
        wanted = {}
        for name, parameter in model.named_parameters():
            names = self._names(name)
            parts = fused_parts(model, name.rpartition(".")[0], len(names)) or [len(parameter)]
            if name in (_EMBEDDING, _HEAD):
                parts = [self.embedding_rows]
            for theirs, rows in zip(names, parts, strict=True):
                shape = (rows, *parameter.shape[1:])
                wanted[theirs] = shape[::-1] if self._is_transposed(name) else shape
        # Some files hold a tied head as a copy of the embedding.
        (head,) = self._names(_HEAD)
        (embedding,) = self._names(_EMBEDDING)
        has_both = head in self.shapes and embedding in self.shapes
        if has_both and head not in wanted and torch.equal(self.read(head), self.read(embedding)):
            wanted[head] = wanted[embedding]
        check_shapes(
            self.path, self.shapes, wanted, "Its config.json describes other weights. Fetch it again."
        )

    def converted(self, model: Denoiser) -> Iterator[tuple[str, Tensor]]:
        for name, _ in model.named_parameters():
            parts = [self.read(theirs) for theirs in self._names(name)]
            if self._is_transposed(name):
                parts = [part.t() for part in parts]
            if name in (_EMBEDDING, _HEAD):
                parts = [parts[0][: model.vocabulary.size]]
            if name == _EMBEDDING and not model.vocabulary.mask_is_token:
                # A new mask starts as the average token, which says least. In float64 every machine gets the same.
                total = sum(rows.sum(0, keepdim=True, dtype=torch.float64) for rows in parts[0].split(4096))
                parts.append(torch.div(total, len(parts[0])).to(parts[0].dtype))
            yield name, torch.cat(parts)

    def _names(self, ours: str) -> list[str]:
        return [name.removeprefix(self.family.prefix) for name in self.family.tensor_names(ours)]

    def _is_transposed(self, ours: str) -> bool:
        return self.family.transposed and ours.startswith("layers.")

    def _index(self, file: Path) -> None:
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                name = key.removeprefix(self.family.prefix)
                if name.endswith(tuple(self.family.ignored)):
                    continue
                if name in self.places:
                    raise UserError(f"{self.path} holds {key} twice. Fetch it again.")
                tensor = opened.get_slice(key)
                if (dtype := tensor.get_dtype()) not in ("F64", "F32", "F16", "BF16"):
                    raise UserError(f"{file} holds {key} as {dtype}. Name a model that is not quantised.")
                self.places[name] = (file, key)
                self.shapes[name] = tuple(tensor.get_shape())

    def _fold(self) -> None:
        stored = {name: self._read(name) for name in self.places}
        try:
            folded = adaln.folded(stored)
        except (KeyError, RuntimeError) as error:
            raise UserError(
                f"The weights in {self.path} lack a tensor, or have one of another shape: {error}. Fetch them again."
            ) from None
        self.shapes = dict(shapes_of(folded))
        self.read = folded.__getitem__

    def _read(self, name: str) -> Tensor:
        file, key = self.places[name]
        with safe_open(file, "pt") as opened:
            return checked_finite(opened.get_tensor(key), key, file)


def fused_parts(model: nn.Module, module: str, count: int) -> list[int] | None:
    """Return the row counts of a module of ours that is `count` of theirs, or None if it is just one."""
    return list(vars(model.get_submodule(module))["parts"]) if count > 1 else None


def checked_finite(tensor: Tensor, name: str, place: Path) -> Tensor:
    if tensor.numel() and not all(map(math.isfinite, tensor.aminmax())):
        raise UserError(f"{place} holds values that are not finite in {name}. Fetch it again.")
    return tensor


def weight_files(path: Path) -> list[Path]:
    """Return the folder's safetensors files, after checking that each one opens."""
    names = [WEIGHTS] if (path / WEIGHTS).exists() else _indexed_files(path)
    for name in names:
        try:
            safe_open(path / name, "pt")
        except (OSError, SafetensorError) as error:
            raise UserError(f"{path / name} cannot be read: {error}. {FETCH_AGAIN}") from None
    return [path / name for name in names]


def repo_of(path: Path) -> str | None:
    """Return the repo's id, if `path` is a snapshot in the Hub's cache."""
    cached = path.parent.parent.name
    if path.parent.name == "snapshots" and cached.startswith("models--"):
        return cached.removeprefix("models--").replace("--", "/")
    return None


def _indexed_files(path: Path) -> list[str]:
    if not (path / WEIGHT_INDEX).exists():
        raise UserError(
            f"{repo_of(path) or path} has no {WEIGHTS} and no {WEIGHT_INDEX}. Pickled weights (.bin, .pt) are "
            "never read: open the model in transformers, and write it again with save_pretrained."
        )
    weight_map = read_json(path / WEIGHT_INDEX).get("weight_map")
    names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    present = {file.name for file in path.glob("*.safetensors")}
    for name in names:
        if name not in present:
            raise UserError(
                f"{path / WEIGHT_INDEX} lists {name}, which is not in that folder. Fetch it again."
            )
    return names
