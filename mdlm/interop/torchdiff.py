"""Checkpoints of TorchDiff 0.1.44 and 0.1.74. Only the safetensors file and config.json are ever opened."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic
import torch
from safetensors import safe_open
from torch import Tensor

from mdlm.checkpoint.model import ModelConfig, recipe_of, write_weights
from mdlm.diffusion import Blocks, WholeRow
from mdlm.errors import Count, Natural, Positive, UserError
from mdlm.interop.torchdiff_files import (
    MAX_CONFIG_BYTES,
    MERGED,
    SIZES,
    VOCAB_SIZE,
    band_in,
    config_of,
    step_in,
    unwrapped,
    usual_tokenizer,
    weights_at,
)
from mdlm.models.banded import BandedTransformer
from mdlm.vocabulary import Vocabulary

log = logging.getLogger(__name__)

NETWORK = "mdlm.models.banded.BandedTransformer"


class Settings(pydantic.BaseModel, extra="allow"):
    """The keys of config.json that no tensor's shape tells, with TorchDiff's defaults."""

    rope_theta: Positive = 50_000.0
    rms_eps: Positive = 1e-6
    max_position_embeddings: Count = 4096
    mask_token_id: Natural | None = None
    canvas_size: Natural = 20
    frozen_emb: bool = False
    use_adapters: bool = False

    @staticmethod
    def parse(text: str | bytes, source: object) -> "Settings":
        try:
            return Settings.model_validate(json.loads(text))
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            cause = f"{'.'.join(map(str, problem['loc']))} {problem['msg'].removeprefix('Input ')}".strip()
        except (ValueError, RecursionError) as error:
            cause = str(error)
        raise UserError(f"{source} is not a config.json of TorchDiff's: {cause}. Mend it, or restore it.")

    @staticmethod
    def read(file: Path) -> "Settings":
        try:
            if file.stat().st_size > MAX_CONFIG_BYTES:
                raise UserError(f"{file} is over 1 MiB, so it is no config.json of TorchDiff's. Restore it.")
            return Settings.parse(file.read_bytes(), file)
        except OSError as error:
            raise UserError(f"{file} cannot be read: {error.strerror}. Check the path.") from None

    def check(self, sizes: dict[str, Any], file: Path) -> None:
        stated = self.model_extra or {}
        if wrong := [
            f"{key} is {stated[key]}, not {sizes[ours]}"
            for key, ours in SIZES.items()
            if key in stated and stated[key] not in (sizes[ours], str(sizes[ours]))
        ]:
            raise UserError(
                f"The config.json of {file} does not fit its weights: {'; '.join(wrong)}. "
                "TorchDiff overwrites that file in every run: put the right one there, or move the weights."
            )


class TorchDiff:
    """A weights file, or a folder of them, which gives its latest."""

    def files(self, path: Path) -> Sequence[Path]:
        if not (file := weights_at(path)):
            return []
        return [file, config] if (config := config_of(file)) else [file]

    def convert(self, path: Path, folder: Path) -> None:
        file, *config = self.files(path)
        with safe_open(file, "pt") as opened:
            metadata = opened.metadata() or {}
            theirs = {unwrapped(name): opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
        if MERGED in metadata:
            settings = Settings.parse(metadata[MERGED], file)
        elif config:
            settings = Settings.read(config[0])
        else:
            settings = Settings()
            log.warning(f"{file} has no config.json beside it, so it is taken to have canvases of 20 tokens.")
        if settings.use_adapters or any(name.startswith("adapters.") for name in theirs):
            raise UserError(
                f"{file} has adapters, which only TorchDiff's deep-stack mode uses, and that mode is not "
                "supported. Name a checkpoint that was trained one band at a time."
            )
        weights = to_ours(theirs, str(file))
        vocab_size, sizes = sizes_of(theirs, str(file))
        settings.check(sizes, file)
        mask_id = vocab_size - 1 if settings.mask_token_id is None else settings.mask_token_id
        if mask_id >= vocab_size:
            raise UserError(
                f"The config.json of {file} has mask_token_id {mask_id}, past its vocabulary. Mend it."
            )
        band = None if MERGED in metadata else band_in(file.name)
        model = {
            "_target_": NETWORK,
            **sizes,
            "rope_theta": settings.rope_theta,
            "norm_eps": settings.rms_eps,
            "train_band": band if band is not None and band < sizes["bands"] else "all",
            "embedding_from": None,
            "train_embedding": not settings.frozen_emb,
        }
        factorization = recipe_of(Blocks(settings.canvas_size) if settings.canvas_size else WholeRow())
        tokenizer = usual_tokenizer() if vocab_size == VOCAB_SIZE else None
        step = int(metadata["step"]) if metadata.get("step", "").isdecimal() else step_in(file.name)
        write_weights(folder, weights.items())
        context, has_tokenizer = settings.max_position_embeddings, tokenizer is not None
        ModelConfig(model, factorization, vocab_size, mask_id, context, has_tokenizer, step).write(
            folder, tokenizer
        )


FORMAT = TorchDiff()


_LAYER = {
    "attention_norm.weight": ["rms_norm1.weight"],
    "attention.qkv.weight": ["attn.q_proj.weight", "attn.k_proj.weight", "attn.v_proj.weight"],
    "attention.query_norm.weight": ["attn.q_norm.weight"],
    "attention.key_norm.weight": ["attn.k_norm.weight"],
    "attention.out.weight": ["attn.o_proj.weight"],
    "mlp_norm.weight": ["rms_norm2.weight"],
    "mlp.gate_up.weight": ["mlp.w_gate.weight", "mlp.w_up.weight"],
    "mlp.down.weight": ["mlp.w_down.weight"],
    "modulation.weight": ["adaln.proj.weight"],
    "modulation.bias": ["adaln.proj.bias"],
}
_CONDITIONING = {
    "times.{}.first.weight": "t_w1",
    "times.{}.second.weight": "t_w2",
    "norms.{}.weight": "final_norm",
}
_UNUSED = ("del_head.", "ins_head.")  # no logit depends on them


def sizes_of(theirs: Mapping[str, Tensor], source: str) -> tuple[int, dict[str, Any]]:
    """The vocabulary's size, and the keys of `model=torchdiff` that decide the shapes."""

    def shape(name: str, rank: int) -> torch.Size:
        if name not in theirs or theirs[name].ndim != rank or not theirs[name].numel():
            raise UserError(f"{source} has no usable tensor {name}. Restore it from a copy.")
        return theirs[name].shape

    shared_embedding = "token_emb.0.weight" not in theirs
    vocab_size, dim = shape("token_emb.weight" if shared_embedding else "token_emb.0.weight", 2)
    (head_dim,) = shape("blocks.0.0.attn.q_norm.weight", 1)
    places = [match.groups() for name in theirs if (match := re.match(r"blocks\.(\d+)\.(\d+)\.", name))]
    bands, layers = (len(set(numbers)) for numbers in zip(*places, strict=True))
    if bands * layers > len(theirs):
        raise UserError(
            f"{source} names {bands} bands of {layers} layers, and lacks most. Restore it from a copy."
        )
    return vocab_size, {
        "dim": dim,
        "bands": bands,
        "layers": layers,
        "heads": max(1, shape("blocks.0.0.attn.q_proj.weight", 2)[0] // head_dim),
        "head_dim": head_dim,
        "ff_dim": shape("blocks.0.0.mlp.w_up.weight", 2)[0],
        "shared_conditioning": "t_w1.0.weight" not in theirs,
        "shared_embedding": shared_embedding,
    }


def to_ours(theirs: Mapping[str, Tensor], source: str) -> dict[str, Tensor]:
    """Refuses, by name, unless the tensors are exactly those of one network."""
    vocab_size, sizes = sizes_of(theirs, source)
    with torch.device("meta"):
        blank = BandedTransformer(Vocabulary(vocab_size, 0), **sizes).state_dict()
    shapes = {name: tensor.shape for name, tensor in to_theirs(blank, sizes).items()}
    problems = {
        "missing": [name for name in shapes if name not in theirs],
        "unexpected": [name for name in theirs if name not in shapes and not name.startswith(_UNUSED)],
        "of another shape": [
            name for name in shapes if name in theirs and theirs[name].shape != shapes[name]
        ],
    }
    if lines := [
        f"\n  {kind} ({len(names)}): {'; '.join(names[:4])}" for kind, names in problems.items() if names
    ]:
        raise UserError(
            f"The tensors of {source} are not those of TorchDiff 0.1.44 or 0.1.74.{''.join(lines)}\n"
            "Name a file that one of those versions wrote."
        )
    return {
        name: torch.cat([theirs[part].float() for part in parts], _axis(name))
        for name, parts in _names(sizes).items()
    }


def to_theirs(ours: Mapping[str, Tensor], sizes: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        part: piece
        for name, parts in _names(sizes).items()
        for part, piece in zip(parts, ours[name].chunk(len(parts), _axis(name)), strict=True)
    }


def _names(sizes: Mapping[str, Any]) -> dict[str, list[str]]:
    """Each of our tensors, and those of theirs that are joined to make it."""

    def copies(name: str, shared: bool) -> list[str]:
        return [f"{name}.weight"] if shared else [f"{name}.{band}.weight" for band in range(sizes["bands"])]

    names = {"embedding.weight": copies("token_emb", sizes["shared_embedding"])}
    for ours, theirs in _CONDITIONING.items():
        names |= {
            ours.format(i): [copy] for i, copy in enumerate(copies(theirs, sizes["shared_conditioning"]))
        }
    for index in range(sizes["bands"] * sizes["layers"]):
        prefix = "blocks.{}.{}.".format(*divmod(index, sizes["layers"]))
        names |= {
            f"layers.{index}.{ours}": [prefix + part for part in parts] for ours, parts in _LAYER.items()
        }
    return names


def _axis(name: str) -> int:
    return int(name == "embedding.weight")
