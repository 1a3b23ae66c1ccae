"""The token embedding of a Llama-style model, from a folder or the Hub."""

import json
from pathlib import Path

import safetensors
from torch import Tensor

from mdlm.errors import UserError

_TENSOR, _WEIGHTS, _INDEX = "model.embed_tokens.weight", "model.safetensors", "model.safetensors.index.json"


def pretrained_embedding(name: str, shape: tuple[int, int]) -> Tensor:
    try:
        file = _fetch(name, _WEIGHTS)
        if file is None and (index := _fetch(name, _INDEX)):
            file = _fetch(name, json.loads(index.read_bytes())["weight_map"][_TENSOR])
        if file is None:
            raise FileNotFoundError
        with safetensors.safe_open(file, "pt") as weights:
            embedding = weights.get_tensor(_TENSOR)
    except Exception as error:  # the Hub client raises its HTTP library's errors too, which differ by version
        raise UserError(
            f"model.embedding_from={name} gave no {_TENSOR} ({type(error).__name__}). Name a folder or a Hub "
            "model with Llama-style safetensors, and check the connection."
        ) from None
    if embedding.shape != shape:
        raise UserError(
            f"model.embedding_from={name} has an embedding of {tuple(embedding.shape)}, and this run's vocabulary "
            f"and model.dim make {shape}. Use that model's tokenizer and width."
        )
    return embedding.float()


def _fetch(name: str, file: str) -> Path | None:
    if (folder := Path(name).expanduser()).is_dir():
        return folder / file if (folder / file).is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except errors.RemoteEntryNotFoundError:
        return None
