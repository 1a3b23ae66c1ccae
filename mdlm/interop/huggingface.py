"""Converts a model that transformers saved.

An autoregressive one stays causal: blocks of one token, read with the logit shift. Training makes it a denoiser.
"""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mdlm.checkpoint.model import CONFIG, TRAINING_KEYS, ModelConfig, meta_model, recipe_of, write_weights
from mdlm.config.instantiate import validated
from mdlm.core.outputs import read_json
from mdlm.data import Tokenizer, load_tokenizer
from mdlm.data.tokenizer_files import VOCABULARY_FILES
from mdlm.errors import Natural, UserError
from mdlm.interop import encoders
from mdlm.interop.families import Architecture, families, translate
from mdlm.interop.their_weights import TheirWeights, repo_of

log = logging.getLogger(__name__)

_MAX_CONTEXT = 8192  # sampling and evaluation use the whole context by default, with dense masks
_FILE_BYTES = 2**30


def source_files(path: Path) -> list[Path]:
    """Return the files that the conversion depends on, or none if transformers did not save this folder."""
    with suppress(UserError):
        config = read_json(path / CONFIG)
        if "model_type" in config and not str(config.get("format")).startswith("mdlm"):
            suffixes = (".json", ".jinja", ".txt", ".model", ".safetensors")
            files = sorted(file for file in path.iterdir() if file.suffix in suffixes and file.is_file())
            return files + [file for file in [Path(os.environ.get("MDLM_FAMILIES", ""))] if file.is_file()]
    return []


def convert(path: Path, folder: Path, weights: bool = True) -> None:
    """Write the model into the empty `folder`. Without `weights`, only its config and tokenizer."""
    stored = read_json(path / CONFIG)
    tokenizer = _own_tokenizer(path)
    if str(stored["model_type"]) not in families() and encoders.is_encoder(stored):
        config = encoders.describe(stored, tokenizer, path)
        _check_tokenizer(tokenizer, config.vocab_size, path)
        if weights:
            _announce(path)
            write_weights(folder, encoders.read_weights(path, config).items(), _FILE_BYTES)
    else:
        config, tokenizer = _convert_decoder(stored, tokenizer, path, folder if weights else None)
    training = validated(stored.get("training", {}), dict[str, Natural | bool], f"{path / CONFIG}: training")
    training = {key: training[key] for key in TRAINING_KEYS if key in training}
    replace(config, context=min(config.context, _MAX_CONTEXT), **training).write(folder, tokenizer)


def _convert_decoder(
    stored: dict[str, Any], tokenizer: Tokenizer | None, path: Path, folder: Path | None
) -> tuple[ModelConfig, Tokenizer | None]:
    repo_id = repo_of(path)
    architecture = translate(stored, path / CONFIG, repo_id or path.resolve().name)
    family = architecture.family
    size = architecture.embedding_rows
    if tokenizer is None and size in family.tokenizers:
        tokenizer = load_tokenizer(family.tokenizers[size])
    _check_tokenizer(tokenizer, size, path)
    if family.attention == "causal":  # its padding rows are dropped, and the mask gets a new one
        size = mask_id = tokenizer.vocab_size if tokenizer else size
    else:
        mask_id = _mask_id(architecture, tokenizer, path)
    config = ModelConfig(
        architecture.model,
        recipe_of(architecture.factorization),
        size,
        mask_id,
        architecture.context,
        has_tokenizer=tokenizer is not None,
        original=_portable(stored, repo_id),
    )
    model = meta_model(config.model, config.vocabulary)
    if folder:
        source = TheirWeights(path, architecture)
        source.check(model)
        _announce(path)
        write_weights(folder, source.converted(model), _FILE_BYTES)
    elif not repo_id and any(path.glob("*.safetensors")):  # a repo's may be only partly downloaded
        TheirWeights(path, architecture).check(model)
    return config, tokenizer


def _mask_id(architecture: Architecture, tokenizer: Tokenizer | None, path: Path) -> int:
    """Return the config's mask id, else the tokenizer's, else the family's."""
    family = architecture.family
    rows = architecture.embedding_rows
    choices = [architecture.mask_id]
    if tokenizer:
        choices += [tokenizer.token_id(family.mask_token), tokenizer.mask_id]
    mask_id = next((each for each in [*choices, family.mask_id] if each is not None), rows)
    if mask_id >= rows:
        raise UserError(
            f"{path} names no mask token among its {rows:,} embedding rows. Put the model's own tokenizer there, "
            f"or give its {CONFIG} the right mask_token_id."
        )
    return mask_id % rows


def _portable(stored: dict[str, Any], repo_id: str | None) -> dict[str, Any]:
    """Return their config without local paths. The authors' code, which is never fetched, is named by its repo."""
    config = {key: value for key, value in stored.items() if not key.startswith("_") and key != "training"}
    if repo_id and isinstance(classes := config.get("auto_map"), dict):
        config["auto_map"] = {
            key: name if "--" in str(name) else f"{repo_id}--{name}" for key, name in classes.items()
        }
    return config


def _own_tokenizer(path: Path) -> Tokenizer | None:
    if not any(any(path.glob(pattern)) for pattern in VOCABULARY_FILES):
        return None
    tokenizer = load_tokenizer(path)
    if tokenizer.name == str(path):
        tokenizer.name = repo_of(path) or f"of {path.resolve().name}"
    return tokenizer


def _check_tokenizer(tokenizer: Tokenizer | None, embedding_rows: int, path: Path) -> None:
    if tokenizer and tokenizer.vocab_size > embedding_rows:
        raise UserError(
            f"The tokenizer in {path} has {tokenizer.vocab_size:,} ids, and the model has "
            f"vocab_size={embedding_rows:,}. Put the model's own tokenizer there."
        )


def _announce(path: Path) -> None:
    log.info(f"Converting {repo_of(path) or path}, which is done once.")
