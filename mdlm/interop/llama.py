"""Autoregressive models that transformers saved, in Llama's layout. They are converted a tensor at a time.

The result is still causal: blocks of one token, read with the logit shift. Training makes it a denoiser.
"""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mdlm.checkpoint.model import CONFIG, ModelConfig, meta_model, recipe_of, write_weights
from mdlm.checkpoint.tensors import check_shapes
from mdlm.data import Tokenizer, load_tokenizer
from mdlm.data.decoding import first_bytes
from mdlm.data.tokenizer_files import VOCABULARY_FILES
from mdlm.diffusion import Blocks
from mdlm.errors import UserError
from mdlm.interop.llama_config import translate
from mdlm.models import Denoiser
from mdlm.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_MODULES = {  # ours, and theirs that are fused into it
    "embedding": ["embed_tokens"],
    "attention_norm": ["input_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.query_norm": ["self_attn.q_norm"],
    "attention.key_norm": ["self_attn.k_norm"],
    "attention.out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down": ["mlp.down_proj"],
    "norm": ["norm"],
    "output": ["lm_head"],
}
_MAX_JSON_BYTES = 16 * 2**20
_MAX_CONTEXT = 8192  # sampling and evaluation use the whole context by default, with dense masks
_FILE_BYTES = 2**30
_AGAIN = "Fetch the model again."


@dataclass(frozen=True)
class Llama:
    """Without `weights`, only the config and the tokenizer are converted. Weights that are there are checked."""

    weights: bool = True

    def files(self, path: Path) -> Sequence[Path]:
        with suppress(UserError):
            config = _json(path / CONFIG)
            if "model_type" in config and not str(config.get("format")).startswith("mdlm"):
                kinds = (".json", ".jinja", ".txt", ".model", ".safetensors")
                return sorted(file for file in path.iterdir() if file.suffix in kinds and file.is_file())
        return []

    def convert(self, path: Path, folder: Path) -> None:
        recipe, rows, context = translate(_json(path / CONFIG), path / CONFIG)
        tokenizer = _tokenizer(path, rows)
        size = tokenizer.vocab_size if tokenizer else rows  # rows past the tokenizer's ids are only padding
        model = meta_model(recipe, Vocabulary(size, size))
        # A Hub repo's weights may not have been fetched yet, or only some of them.
        if self.weights or (_repo_of(path) is None and any(path.glob("*.safetensors"))):
            source = _Weights(path)
            source.check(model, rows)
        if self.weights:
            log.info(f"Converting {_repo_of(path) or path}, which is done once.")
            write_weights(folder, source.converted(model), _FILE_BYTES)
        context = min(context, _MAX_CONTEXT)
        ModelConfig(recipe, recipe_of(Blocks(1)), size, size, context, bool(tokenizer)).write(
            folder, tokenizer
        )


class _Weights:
    """Their tensors, by name without the leading `model.`, which a model saved without its head lacks."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.places: dict[str, tuple[Path, str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for file in _weight_files(path):
            first_bytes(file)  # refuses the pointers that a clone without Git LFS leaves
            try:
                with safe_open(file, "pt") as opened:
                    for key in opened.keys():  # noqa: SIM118
                        self._note(file, key, opened.get_slice(key))
            except (OSError, SafetensorError) as error:
                raise UserError(f"{file} cannot be read: {error}. {_AGAIN}") from None

    def check(self, model: Denoiser, rows: int) -> None:
        wanted = {}
        for name, parameter in model.named_parameters():
            parts = getattr(model.get_submodule(name.rpartition(".")[0]), "parts", parameter.shape[:1])
            for theirs, part in zip(_their_names(name), parts, strict=True):
                wanted[theirs] = (rows if theirs in (_EMBEDDING, _HEAD) else part, *parameter.shape[1:])
        if _HEAD in self.shapes and _HEAD not in wanted and self._head_repeats_embedding():
            wanted[_HEAD] = wanted[_EMBEDDING]
        check_shapes(self.path, self.shapes, wanted, f"Its config.json describes other weights. {_AGAIN}")

    def converted(self, model: Denoiser) -> Iterator[tuple[str, Tensor]]:
        for name, _ in model.named_parameters():
            parts = [self._read(theirs) for theirs in _their_names(name)]
            if name in ("embedding.weight", "output.weight"):
                parts = [parts[0][: model.vocabulary.size]]
            if name == "embedding.weight":  # the mask starts as the average token, which says least
                total = sum(rows.sum(0, keepdim=True, dtype=torch.float32) for rows in parts[0].split(4096))
                parts.append(torch.div(total, len(parts[0])).to(parts[0].dtype))
            yield name, torch.cat(parts)

    def _note(self, file: Path, key: str, tensor: Any) -> None:
        name = key.removeprefix("model.")
        if name.endswith("rotary_emb.inv_freq"):  # older files hold it; it follows from the config
            return
        if name in self.places:
            raise UserError(f"{self.path} holds {key} twice. {_AGAIN}")
        if tensor.get_dtype() not in ("F64", "F32", "F16", "BF16"):
            raise UserError(
                f"{file} holds {key} as {tensor.get_dtype()}. Name a model that is not quantised."
            )
        self.places[name], self.shapes[name] = (file, key), tuple(tensor.get_shape())

    def _read(self, name: str) -> Tensor:
        file, key = self.places[name]
        with safe_open(file, "pt") as opened:
            tensor = opened.get_tensor(key)
        if not all(map(math.isfinite, tensor.aminmax())):
            raise UserError(f"{file} holds values that are not finite in {key}. {_AGAIN}")
        return tensor

    def _head_repeats_embedding(self) -> bool:
        return _EMBEDDING in self.shapes and torch.equal(self._read(_HEAD), self._read(_EMBEDDING))


def _their_names(name: str) -> list[str]:
    *words, leaf = name.split(".")
    layer = words[:2] if words[0] == "layers" else []
    return [".".join([*layer, theirs, leaf]) for theirs in _MODULES[".".join(words[len(layer) :])]]


def _weight_files(path: Path) -> list[Path]:
    if (path / _WEIGHTS).exists():
        return [path / _WEIGHTS]
    if not (path / _INDEX).exists():
        raise UserError(
            f"{_repo_of(path) or path} has no {_WEIGHTS} and no {_INDEX}. Pickled weights (.bin, .pt) are never "
            "read: open the model in transformers, and write it again with save_pretrained."
        )
    places = _json(path / _INDEX).get("weight_map")
    names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    present = {file.name for file in path.glob("*.safetensors") if file.is_file()}
    if missing := [name for name in names if name not in present]:
        raise UserError(f"{path / _INDEX} lists {missing[0]}, which is not in that folder. {_AGAIN}")
    return [path / name for name in names]


def _tokenizer(path: Path, rows: int) -> Tokenizer | None:
    if not any(any(path.glob(pattern)) for pattern in VOCABULARY_FILES):
        return None
    tokenizer = load_tokenizer(path)
    if tokenizer.name == str(path):
        tokenizer.name = _repo_of(path) or f"of {path.resolve().name}"
    if tokenizer.vocab_size > rows:
        raise UserError(
            f"The tokenizer in {path} has {tokenizer.vocab_size:,} ids, and the model has vocab_size={rows:,}. "
            "Put the model's own tokenizer there."
        )
    return tokenizer


def _repo_of(path: Path) -> str | None:
    """The id of the repo, if `path` is its copy in the Hub's cache."""
    owner = path.parent.parent.name
    is_copy = path.parent.name == "snapshots" and owner.startswith("models--")
    return owner.removeprefix("models--").replace("--", "/") if is_copy else None


def _json(file: Path) -> dict[str, Any]:
    try:
        if file.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError("it is over 16 MiB")
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{file} cannot be read: {error}. {_AGAIN}") from None
