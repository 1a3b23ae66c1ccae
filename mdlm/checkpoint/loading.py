"""Reads a stored model's weights. An adapter's folder comes after those of its base, and is merged into them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from mdlm.checkpoint import tensors
from mdlm.checkpoint.model import ModelConfig, meta_model, read_tokenizer
from mdlm.config import environment
from mdlm.config.instantiate import instantiate
from mdlm.data import Tokenizer
from mdlm.diffusion import Factorization
from mdlm.models import Denoiser
from mdlm.models.lora import FACTORS, stored_parameters
from mdlm.parallel.shards import LocalShard, index

_BYTES_AT_ONCE = 2**28


@dataclass(frozen=True)
class StoredModel:
    model: Denoiser
    factorization: Factorization
    tokenizer: Tokenizer | None
    context: int
    step: int
    trained_length: int | None = None


def load_model(
    folder: Path,
    device: torch.device | str = "cpu",
    trust_code: bool = False,
    bases: Sequence[Path] = (),
    dtype: torch.dtype = torch.float32,
) -> StoredModel:
    """Load a model, with an adapter merged into its `bases`. The layers' matrices are kept in `dtype`."""
    config = ModelConfig.read(folder)
    if not trust_code:
        config.vet(folder)
    recipe = environment.restore_references(config.model) if config.needs_trust else config.model
    model = meta_model(recipe, config.vocabulary)
    factorization = instantiate(config.factorization, "factorization")
    model.check_factorization(factorization)
    tensors.check_fit(folder, stored_parameters(meta_model(recipe, config.vocabulary, config.adapter)))
    tokenizer = read_tokenizer(folder)
    model.round_matrices(dtype)
    model.to_empty(device=device).eval()
    read_into([*bases, folder], {name: LocalShard.whole(p.data) for name, p in model.named_parameters()})
    return StoredModel(model, factorization, tokenizer, config.context, config.step, config.trained_length)


def merged_weights(folders: Sequence[Path]) -> Iterator[tuple[str, Tensor]]:
    """Yield each whole tensor of the model in the first folder, with the adapters in the others added in float32."""
    *below, top = folders
    if not below:
        yield from tensors.stream(top, _BYTES_AT_ONCE)
        return
    adapter = ModelConfig.read(top).adapter
    assert adapter
    factors = dict(tensors.stream(top, _BYTES_AT_ONCE))
    for name, tensor in merged_weights(below):
        a, b = (factors.get(f"{name.removesuffix('.weight')}.{factor}") for factor in FACTORS)
        if a is not None and b is not None:
            tensor = tensor.float().addmm(b.float(), a.float(), alpha=adapter.scale)
        yield name, tensor


def read_into(folders: Sequence[Path], shards: Mapping[str, LocalShard]) -> None:
    """Fill `shards` with the weights of `merged_weights`. Without an adapter, only their own blocks are read."""
    if len(folders) == 1:
        tensors.read(folders[0], shards)
        return
    for name, whole in merged_weights(folders):
        for box, values in shards[name].blocks() if name in shards else ():
            values.copy_(whole[index(box)])
