"""What a run takes over from the model that `init_from` or `resume_from` names, beside its weights."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mdlm.checkpoint import folders
from mdlm.checkpoint.locate import locate
from mdlm.checkpoint.model import TRANSFORMER, ModelConfig, read_tokenizer, recipe_of
from mdlm.data import Corpus, Tokenizer
from mdlm.diffusion import Factorization, NextToken
from mdlm.errors import UserError

log = logging.getLogger(__name__)


def folder(config: Mapping[str, Any], weights: bool = True) -> Path | None:
    """Where that model's config and tokenizer are. Once the run has saved, the original may be deleted."""
    key = next((key for key in ("init_from", "resume_from") if config[key] is not None), None)
    if key is None:
        return None
    if config["run_dir"] is not None:
        for own in folders.finished(folders.root_for(config["run_dir"], config["save"]["dir"])):
            with suppress(UserError):
                read_tokenizer(own)
                return own
    return locate(str(config[key]), key, verify=False, weights=weights and not config["dry_run"])


def architecture(config: Mapping[str, Any], typed: set[str]) -> dict[str, Any]:
    """The `model` group: that model's, under whatever was `typed` on the command line."""
    model, source = config["model"], folder(config, weights=False)
    stored = ModelConfig.read(source) if source else None
    if stored and not typed & {"model", "model._target_"}:
        target, nested = stored.model.get("_target_"), "_target_" in str(list(stored.model.values()))
        if not stored.has_own_network and (target != model["_target_"] or nested):
            raise UserError(
                f"{source} holds a {target}, and a stored file may not choose the code that runs. "
                "Name the architecture yourself, with model=NAME."
            )
        model = _overlaid(stored.model, model, typed, "model")
    if isinstance(model, dict) and model.get("_target_") == TRANSFORMER and "model.shift" not in typed:
        shift = _needs_shift(config, stored)
        if shift != model.get("shift", False):
            log.info(
                f"model.shift={str(shift).lower()} suits these weights and this objective, so it is used."
            )
            model = model | {"shift": shift}
    return model


def inherit_vocab_size(config: dict[str, Any]) -> None:
    """Where the tokenizer comes from that model, a recipe's size of the vocabulary gives way to its own."""
    data = config["data"]
    if data.get("vocab_size") and not data.get("tokenizer") and (source := folder(config, weights=False)):
        stored = ModelConfig.read(source)
        data["vocab_size"] = stored.vocab_size if stored.has_tokenizer else data["vocab_size"]


def _overlaid(stored: dict[str, Any], given: dict[str, Any], typed: set[str], group: str) -> dict[str, Any]:
    changed = {key: value for key, value in given.items() if f"{group}.{key}" in typed}
    for key in given.keys() - changed.keys():
        if any(name.startswith(f"{group}.{key}.") for name in typed):
            changed[key] = _overlaid(stored.get(key) or {}, given[key], typed, f"{group}.{key}")
    return stored | changed


def _needs_shift(config: Mapping[str, Any], stored: ModelConfig | None) -> bool:
    """Weights that predict the next token need one shift: the autoregressive objective's, or the network's."""
    if config.get("objective") == {"_target_": "mdlm.diffusion.Autoregressive"}:
        return False
    if stored is None:
        return config["model"].get("shift", False)
    return stored.model.get("shift") or stored.factorization == recipe_of(NextToken())


def check_objective(source: Path, factorization: Factorization) -> None:
    """For when no objective was named: going on with another than the model's would be an accident."""
    config = ModelConfig.read(source)
    stored = config.factorization
    if config.step and stored != recipe_of(factorization):  # an import has had none of our objectives
        name = str(stored.get("_target_")).rpartition(".")[2]
        size = f" of {stored['block_size']}" if "block_size" in stored else ""
        raise UserError(
            f"{source} was trained with another objective than this run's default ({name}{size}). Say which to train "
            "with: objective=mdlm, objective=autoregressive, or objective=block objective.block_size=N."
        )


def check_rate(source: Path, config: Mapping[str, Any]) -> None:
    """For when no rate was named: the default recipe's is for a small model that starts from nothing."""
    stored, rate = ModelConfig.read(source), config["optimizer"].get("lr", 0)
    if not stored.step and stored.model.get("shift") and rate > 1e-3:
        log.warning(f"optimizer.lr={rate} is high for pretrained weights. Add recipe=adapt, or name a rate.")


def check_vocabulary(source: Path, corpus: Corpus) -> None:
    stored, theirs, ours = ModelConfig.read(source), read_tokenizer(source), corpus.tokenizer
    if theirs and ours and theirs.fingerprint != ours.fingerprint and not _same_ids(theirs, ours):
        raise UserError(
            f"{source} was trained with the tokenizer {theirs.name}, and the data uses {ours.name}. "
            "Leave data.tokenizer unset, or prepare the shards with the model's tokenizer."
        )
    if stored.image != corpus.vocabulary.image:
        raise UserError(
            f"{source} was trained on {stored.image or 'text'}, and the data is "
            f"{corpus.vocabulary.image or 'text'}. Name data of the model's kind, or start without it."
        )
    if stored.vocabulary != corpus.vocabulary:
        raise UserError(
            f"{source} has {stored.vocab_size} tokens and mask id {stored.mask_id}; the data has "
            f"{corpus.vocabulary.size} and {corpus.vocabulary.mask_id}. "
            f"Set data.vocab_size={stored.vocab_size} data.mask_id={stored.mask_id}."
            + " It has no tokenizer, so for text name its own with data.tokenizer."
            * bool(ours and not theirs)
        )


def _same_ids(one: Tokenizer, other: Tokenizer) -> bool:
    """True for a base and an instruct tokenizer that differ only in their template and end token."""
    ids = range(0, one.vocab_size, 7)
    return one.vocab_size == other.vocab_size and all(one.decode([i]) == other.decode([i]) for i in ids)
