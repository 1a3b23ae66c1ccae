"""TorchDiff's tensors beside those of `model=torchdiff`: their names, and the sizes that their shapes imply."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mdlm.errors import UserError
from mdlm.models.banded import BandedTransformer
from mdlm.vocabulary import Vocabulary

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
