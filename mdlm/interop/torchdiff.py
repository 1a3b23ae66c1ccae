"""Converts checkpoints of TorchDiff 0.1.44 and 0.1.74. Only the safetensors file and config.json are ever opened."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic
import torch
from safetensors import safe_open
from torch import Tensor

from mdlm.checkpoint.model import ModelConfig, meta_model, recipe_of, write_weights
from mdlm.checkpoint.tensors import check_shapes, shapes_of
from mdlm.core.outputs import invalid_keys, read_json
from mdlm.diffusion import Blocks, WholeRow
from mdlm.errors import Count, Natural, Positive, UserError
from mdlm.interop import torchdiff_files
from mdlm.interop.torchdiff_files import MERGED, SIZES, VOCAB_SIZE
from mdlm.vocabulary import Vocabulary

log = logging.getLogger(__name__)

NETWORK = "mdlm.models.banded.BandedTransformer"

# Each of our tensors in a layer, and those of theirs that are fused into it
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
    def parse(text: str, source: Path) -> "Settings":
        try:
            return Settings.model_validate_json(text)
        except pydantic.ValidationError as error:
            raise UserError(
                f"{source} is not a config.json of TorchDiff's: {invalid_keys(error)}. Mend it, or restore it."
            ) from None

    @staticmethod
    def read(file: Path) -> "Settings":
        return Settings.parse(json.dumps(read_json(file)), file)

    def check(self, sizes: dict[str, Any], file: Path) -> None:
        """Refuse a config.json whose sizes are not those of the weights."""
        stated = self.model_extra or {}
        wrong = [
            f"{key} is {stated[key]}, not {sizes[ours]}"
            for key, ours in SIZES.items()
            if key in stated and stated[key] not in (sizes[ours], str(sizes[ours]))
        ]
        if wrong:
            raise UserError(
                f"The config.json of {file} does not fit its weights: {'; '.join(wrong)}. "
                "TorchDiff overwrites that file in every run: put the right one there, or move the weights."
            )


def source_files(path: Path) -> list[Path]:
    """Return the weights and any config.json, or nothing if TorchDiff did not write `path`."""
    if not (file := torchdiff_files.weights_at(path)):
        return []
    config = torchdiff_files.config_of(file)
    return [file, config] if config else [file]


def convert(path: Path, folder: Path) -> None:
    """Write the model of a weights file, or of a folder's latest, into the empty `folder`."""
    file = source_files(path)[0]
    with safe_open(file, "pt") as opened:
        metadata = opened.metadata() or {}
        theirs = {torchdiff_files.unwrapped(key): opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118
    settings = _settings(file, metadata)
    if settings.use_adapters or any(name.startswith("adapters.") for name in theirs):
        raise UserError(
            f"{file} has adapters, which only TorchDiff's deep-stack mode uses, and that mode is not "
            "supported. Name a checkpoint that was trained one band at a time."
        )
    vocab_size, sizes = _sizes(theirs, file)
    mask_id = vocab_size - 1 if settings.mask_token_id is None else settings.mask_token_id
    if mask_id >= vocab_size:
        raise UserError(
            f"The config.json of {file} has mask_token_id {mask_id}, past its vocabulary. Mend it."
        )
    band = None if MERGED in metadata else torchdiff_files.band_in(file.name)
    model = {
        "_target_": NETWORK,
        **sizes,
        "rope_theta": settings.rope_theta,
        "norm_eps": settings.rms_eps,
        "train_band": band if band is not None and band < sizes["bands"] else "all",
        "embedding_from": None,
        "train_embedding": not settings.frozen_emb,
    }
    wanted = to_theirs(meta_model(model, Vocabulary(vocab_size, mask_id)).state_dict(), sizes)
    used = {name: tensor for name, tensor in theirs.items() if not name.startswith(_UNUSED)}
    check_shapes(file, shapes_of(used), shapes_of(wanted), "Name a file of TorchDiff 0.1.44 or 0.1.74.")
    settings.check(sizes, file)

    write_weights(folder, _to_ours(theirs, sizes).items())
    tokenizer = torchdiff_files.usual_tokenizer() if vocab_size == VOCAB_SIZE else None
    step = metadata.get("step", "")
    config = ModelConfig(
        model=model,
        factorization=recipe_of(Blocks(settings.canvas_size) if settings.canvas_size else WholeRow()),
        vocab_size=vocab_size,
        mask_id=mask_id,
        context=settings.max_position_embeddings,
        has_tokenizer=tokenizer is not None,
        step=int(step) if step.isdecimal() else torchdiff_files.step_in(file.name),
    )
    config.write(folder, tokenizer)


def to_theirs(ours: Mapping[str, Tensor], sizes: Mapping[str, Any]) -> dict[str, Tensor]:
    theirs: dict[str, Tensor] = {}
    for name, parts in _names(sizes).items():
        theirs.update(zip(parts, ours[name].chunk(len(parts), _fused_dim(name)), strict=True))
    return theirs


def _to_ours(theirs: Mapping[str, Tensor], sizes: Mapping[str, Any]) -> dict[str, Tensor]:
    return {
        name: torch.cat([theirs[part].float() for part in parts], _fused_dim(name))
        for name, parts in _names(sizes).items()
    }


def _settings(file: Path, metadata: dict[str, str]) -> Settings:
    if MERGED in metadata:
        return Settings.parse(metadata[MERGED], file)
    if config := torchdiff_files.config_of(file):
        return Settings.read(config)
    log.warning(f"{file} has no config.json beside it, so it is taken to have canvases of 20 tokens.")
    return Settings()


def _sizes(theirs: Mapping[str, Tensor], file: Path) -> tuple[int, dict[str, Any]]:
    """Return the vocabulary's size, and the keys of `model=torchdiff` that the tensors' shapes imply."""

    def shape(name: str, ndim: int) -> torch.Size:
        if name not in theirs or theirs[name].ndim != ndim or not theirs[name].numel():
            raise UserError(f"{file} has no usable tensor {name}. Restore it from a copy.")
        return theirs[name].shape

    shared_embedding = "token_emb.0.weight" not in theirs
    vocab_size, dim = shape("token_emb.weight" if shared_embedding else "token_emb.0.weight", 2)
    (head_dim,) = shape("blocks.0.0.attn.q_norm.weight", 1)
    places = [match for name in theirs if (match := re.match(r"blocks\.(\d+)\.(\d+)\.", name))]
    bands = len({place[1] for place in places})
    layers = len({place[2] for place in places})
    if bands * layers > len(theirs):
        raise UserError(
            f"{file} names {bands} bands of {layers} layers, and lacks most. Restore it from a copy."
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


def _names(sizes: Mapping[str, Any]) -> dict[str, list[str]]:
    """Map each of our tensors to those of theirs that are fused into it."""

    def copies(name: str, shared: bool) -> list[str]:
        return [f"{name}.weight"] if shared else [f"{name}.{band}.weight" for band in range(sizes["bands"])]

    names = {"embedding.weight": copies("token_emb", sizes["shared_embedding"])}
    for ours, theirs in _CONDITIONING.items():
        for band, copy in enumerate(copies(theirs, sizes["shared_conditioning"])):
            names[ours.format(band)] = [copy]
    for index in range(sizes["bands"] * sizes["layers"]):
        band, layer = divmod(index, sizes["layers"])
        for ours, parts in _LAYER.items():
            names[f"layers.{index}.{ours}"] = [f"blocks.{band}.{layer}.{part}" for part in parts]
    return names


def _fused_dim(name: str) -> int:
    return 1 if name == "embedding.weight" else 0
