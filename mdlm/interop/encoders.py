"""Converts a masked language model. transformers reads its weights, and `Encoder` must give the same logits."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mdlm.checkpoint.model import ENCODER, ModelConfig, meta_model, recipe_of
from mdlm.data import Tokenizer
from mdlm.diffusion import WholeRow
from mdlm.errors import UserError
from mdlm.interop.their_weights import checked_finite, weight_files
from mdlm.models.encoder import safe_config, transformers_parts
from mdlm.vocabulary import Vocabulary

OUR_KEYS = ("training", "generation")  # which an export adds to their config.json


def is_encoder(stored: dict[str, Any]) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return str(stored["model_type"]) in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def describe(stored: dict[str, Any], tokenizer: Tokenizer | None, path: Path) -> ModelConfig:
    """Return our config for the encoder whose config.json is `stored`."""
    mask_id = tokenizer.mask_id if tokenizer else None
    if tokenizer is None or mask_id is None or len(tokenizer.frame_ids) != 2:
        raise UserError(
            f"An encoder needs a tokenizer with a mask token, a start token and an end token, and {path} has none. "
            "Put the model's own tokenizer there."
        )
    for key in ("is_decoder", "is_encoder_decoder", "quantization_config"):
        if stored.get(key):
            raise _unsupported(path, stored, f"it sets {key}")
    config = {key: value for key, value in safe_config(stored).items() if key not in OUR_KEYS}
    start_id, end_id = tokenizer.frame_ids
    tokenizer.start_ids = []  # the network adds it
    recipe = {"_target_": ENCODER, "config": config, "start_id": start_id, "end_id": end_id, "max_length": 1}
    try:
        if config.get("num_hidden_layers", 0) > 1024:
            raise ValueError("it has over 1,024 layers")
        model: Any = meta_model(recipe, Vocabulary(2, 2))
        model.specs()
    except Exception as error:  # transformers raises all kinds
        raise _unsupported(path, stored, error) from None
    recipe["max_length"] = context = _positions(model.network) - 2
    return ModelConfig(recipe, recipe_of(WholeRow()), len(model.head()), mask_id, context, has_tokenizer=True)


@torch.no_grad()
def read_weights(path: Path, config: ModelConfig) -> dict[str, Tensor]:
    stored = config.model["config"]
    weight_files(path)
    kind, built = transformers_parts(stored)
    theirs, report = kind.from_pretrained(
        path, config=built, use_safetensors=True, ignore_mismatched_sizes=True, output_loading_info=True
    )
    problems = {
        "missing": report["missing_keys"],
        "of another shape": [name for name, *_ in report["mismatched_keys"]],
        # A pooler or a head for another task may be left over, but no layer.
        "unexpected": [name for name in report["unexpected_keys"] if re.search(r"layers?\.\d+\.", name)],
    }
    for problem, names in problems.items():
        if names:
            raise UserError(
                f"The weights in {path} do not fit a masked language model.\n  {problem}: "
                f"{'; '.join(sorted(names)[:4])}\nName a model that has its masked-LM head, or fetch it again."
            )
    ours = meta_model(config.model, config.vocabulary)
    found = dict(theirs.named_parameters("network", remove_duplicate=False))
    weights = {name: checked_finite(found[name].data, name, path) for name, _ in ours.named_parameters()}
    ours.load_state_dict(weights, assign=True)
    try:
        _compare(ours, theirs)
    except Exception as error:
        raise _unsupported(path, stored, error) from None
    return weights


def _compare(ours: Any, theirs: Any) -> None:
    """Raise unless a padded sequence gets the logits that transformers gives it without padding."""
    length = min(12, ours.max_length)
    tokens = ours.vocabulary.size // 2 + torch.arange(length)[None] % 5
    real = length - 3
    mask = (torch.arange(length) < real)[None, None, None]
    found = ours.logits(ours(tokens, mask=mask))[:, :real]
    framed = torch.tensor([[ours.start_id, *tokens[0, :real], ours.end_id]])
    expected = theirs(input_ids=framed).logits[:, 1:-1]
    difference = (found - expected).nan_to_num(nan=torch.inf, neginf=0).abs().max()  # our mask is -inf
    if difference > 1e-3 * expected.abs().max():
        raise ValueError("its logits change with padding, or are not linear in its last hidden state")


def _positions(network: Any) -> int:
    """Return how many tokens the network takes. RoBERTa's table starts after a row for padding."""
    for name, table in network.named_modules():
        if name.endswith(".position_embeddings") and getattr(table, "padding_idx", None) is not None:
            return len(table.weight) - table.padding_idx - 1
    return getattr(network.config, "max_position_embeddings", 512)


def _unsupported(path: Path, stored: dict[str, Any], cause: object) -> UserError:
    text = " ".join(str(cause).split())[:200].rstrip(".")
    return UserError(
        f"{path} has model_type={stored['model_type']}, which cannot be a denoiser: {text}. Name another encoder."
    )
