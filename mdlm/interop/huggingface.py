"""Converts an autoregressive model that transformers saved, one tensor at a time.

The result is still causal: blocks of one token, read with the logit shift. Training makes it a denoiser.
"""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mdlm.checkpoint.model import (
    CONFIG,
    WEIGHT_INDEX,
    WEIGHTS,
    ModelConfig,
    meta_model,
    recipe_of,
    write_weights,
)
from mdlm.checkpoint.tensors import FETCH_AGAIN, check_shapes
from mdlm.core.outputs import read_json
from mdlm.data import Tokenizer, load_tokenizer
from mdlm.data.tokenizer_files import VOCABULARY_FILES
from mdlm.diffusion import Blocks
from mdlm.errors import UserError
from mdlm.interop.families import Architecture, translate
from mdlm.models import Denoiser
from mdlm.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_EMBEDDING = "embedding.weight"
_HEAD = "output.weight"
_MAX_CONTEXT = 8192  # sampling and evaluation use the whole context by default, with dense masks
_FILE_BYTES = 2**30


def source_files(path: Path) -> list[Path]:
    """Return the files that the conversion depends on, or none if transformers did not save this folder."""
    with suppress(UserError):
        config = read_json(path / CONFIG)
        if "model_type" in config and not str(config.get("format")).startswith("mdlm"):
            suffixes = (".json", ".jinja", ".txt", ".model", ".safetensors")
            return sorted(file for file in path.iterdir() if file.suffix in suffixes and file.is_file())
    return []


def convert(path: Path, folder: Path, weights: bool = True) -> None:
    """Write the model into the empty `folder`. Without `weights`, only its config and tokenizer."""
    architecture = translate(read_json(path / CONFIG), path / CONFIG)
    tokenizer = _tokenizer(path, architecture.embedding_rows)
    size = tokenizer.vocab_size if tokenizer else architecture.embedding_rows
    model = meta_model(architecture.model, Vocabulary(size, size))
    repo_id = _repo_of(path)
    if weights:
        source = _Weights(path, architecture)
        source.check(model)
        log.info(f"Converting {repo_id or path}, which is done once.")
        write_weights(folder, source.converted(model), _FILE_BYTES)
    elif not repo_id and any(path.glob("*.safetensors")):  # a repo's may be only partly downloaded
        _Weights(path, architecture).check(model)
    context = min(architecture.context, _MAX_CONTEXT)
    config = ModelConfig(architecture.model, recipe_of(Blocks(1)), size, size, context, tokenizer is not None)
    config.write(folder, tokenizer)


class _Weights:
    """Their tensors, by name without the leading `model.`, which a model that was saved without its head lacks."""

    def __init__(self, path: Path, architecture: Architecture) -> None:
        self.path = path
        self.architecture = architecture
        self.places: dict[str, tuple[Path, str]] = {}  # the file, and the full name
        self.shapes: dict[str, tuple[int, ...]] = {}
        for file in _weight_files(path):
            try:
                self._index(file)
            except (OSError, SafetensorError) as error:
                raise UserError(f"{file} cannot be read: {error}. {FETCH_AGAIN}") from None

    def check(self, model: Denoiser) -> None:
        wanted = {}
        for name, parameter in model.named_parameters():
            parts = getattr(model.get_submodule(name.rpartition(".")[0]), "parts", parameter.shape[:1])
            if name in (_EMBEDDING, _HEAD):
                parts = [self.architecture.embedding_rows]
            for theirs, rows in zip(self._their_names(name), parts, strict=True):
                wanted[theirs] = (rows, *parameter.shape[1:])
        # Some files hold a tied head as a copy of the embedding.
        (head,) = self._their_names(_HEAD)
        (embedding,) = self._their_names(_EMBEDDING)
        has_both = head in self.shapes and embedding in self.shapes
        if has_both and head not in wanted and torch.equal(self._read(head), self._read(embedding)):
            wanted[head] = wanted[embedding]
        check_shapes(
            self.path, self.shapes, wanted, "Its config.json describes other weights. Fetch it again."
        )

    def converted(self, model: Denoiser) -> Iterator[tuple[str, Tensor]]:
        for name, _ in model.named_parameters():
            parts = [self._read(theirs) for theirs in self._their_names(name)]
            if name in (_EMBEDDING, _HEAD):
                parts = [parts[0][: model.vocabulary.size]]
            if name == _EMBEDDING:  # the mask starts as the average token, which says least
                total = sum(rows.sum(0, keepdim=True, dtype=torch.float32) for rows in parts[0].split(4096))
                parts.append(torch.div(total, len(parts[0])).to(parts[0].dtype))
            yield name, torch.cat(parts)

    def _their_names(self, name: str) -> list[str]:
        module, _, leaf = name.rpartition(".")
        layer = re.findall(r"\d+", module)
        patterns = self.architecture.modules[re.sub(r"\d+", "{}", module)]
        return [f"{pattern.format(*layer)}.{leaf}" for pattern in patterns]

    def _index(self, file: Path) -> None:
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                name = key.removeprefix("model.")
                if name.endswith("rotary_emb.inv_freq"):  # older files hold it; it follows from the config
                    continue
                if name in self.places:
                    raise UserError(f"{self.path} holds {key} twice. Fetch it again.")
                tensor = opened.get_slice(key)
                if (dtype := tensor.get_dtype()) not in ("F64", "F32", "F16", "BF16"):
                    raise UserError(f"{file} holds {key} as {dtype}. Name a model that is not quantised.")
                self.places[name] = (file, key)
                self.shapes[name] = tuple(tensor.get_shape())

    def _read(self, name: str) -> Tensor:
        file, key = self.places[name]
        with safe_open(file, "pt") as opened:
            tensor = opened.get_tensor(key)
        if not all(map(math.isfinite, tensor.aminmax())):
            raise UserError(f"{file} holds values that are not finite in {key}. Fetch it again.")
        return tensor


def _weight_files(path: Path) -> list[Path]:
    if (path / WEIGHTS).exists():
        return [path / WEIGHTS]
    if not (path / WEIGHT_INDEX).exists():
        raise UserError(
            f"{_repo_of(path) or path} has no {WEIGHTS} and no {WEIGHT_INDEX}. Pickled weights (.bin, .pt) are "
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
    return [path / name for name in names]


def _tokenizer(path: Path, embedding_rows: int) -> Tokenizer | None:
    if not any(any(path.glob(pattern)) for pattern in VOCABULARY_FILES):
        return None
    tokenizer = load_tokenizer(path)
    if tokenizer.name == str(path):
        tokenizer.name = _repo_of(path) or f"of {path.resolve().name}"
    if tokenizer.vocab_size > embedding_rows:
        raise UserError(
            f"The tokenizer in {path} has {tokenizer.vocab_size:,} ids, and the model has "
            f"vocab_size={embedding_rows:,}. Put the model's own tokenizer there."
        )
    return tokenizer


def _repo_of(path: Path) -> str | None:
    """Return the repo's id, if `path` is a snapshot in the Hub's cache."""
    cached = path.parent.parent.name
    if path.parent.name == "snapshots" and cached.startswith("models--"):
        return cached.removeprefix("models--").replace("--", "/")
    return None
