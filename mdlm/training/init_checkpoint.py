"""What a run takes over from the model that `init_from` or `resume_from` names, beside its weights."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from mdlm.checkpoint import folders
from mdlm.checkpoint.model import TRANSFORMER, Base, ModelConfig, read_tokenizer, recipe_of
from mdlm.config.environment import is_reference
from mdlm.config.instantiate import accepts, instantiate, locate_target
from mdlm.config.overrides import AUTO
from mdlm.core.hub_client import on_disk
from mdlm.core.secrets import scrub
from mdlm.data import Corpus, Tokenizer
from mdlm.data.bpe import BPE
from mdlm.diffusion import NextToken
from mdlm.errors import UserError
from mdlm.interop.base import describe_base, find_base
from mdlm.interop.locate import locate
from mdlm.training.run_dir import RunDir
from mdlm.training.tasks import PostTraining

log = logging.getLogger(__name__)

_MASKED_DIFFUSION = "mdlm.diffusion.MaskedDiffusion"


def folder(config: Mapping[str, Any], weights: bool = True) -> Path | None:
    """Return where that model's config and tokenizer are. Once the run has saved, the original may be deleted."""
    key = next((key for key in ("init_from", "resume_from") if config[key] is not None), None)
    if key is None:
        return None
    download = weights and not config["dry_run"]
    return _own_checkpoint(config) or locate(str(config[key]), key, verify=False, weights=download)


def find_start_of_run(config: Mapping[str, Any]) -> tuple[Base, Path]:
    """Return the weights that the run first started from: their record, and their folder. They must be unchanged."""
    init_from = None if config["init_from"] is None else str(config["init_from"])
    continued = _own_checkpoint(config) or (None if init_from else folder(config))
    if continued:
        found = find_base(continued, init_from)
        base = cast(Base, ModelConfig.read(continued).base)
        if init_from and (place := on_disk(init_from)) and found.resolve().is_relative_to(place.resolve()):
            base = Base(scrub(str(place.absolute())), base.digest)  # it may have moved
        return base, found
    assert init_from
    return describe_base(init_from), locate(init_from, "init_from", verify=False)


def tokenizer(config: Mapping[str, Any]) -> Tokenizer | None:
    """Return that model's tokenizer, or the BPE that this run trained when it began."""
    source = folder(config)
    if source is None and config["data"].get("tokenizer") == BPE:
        source = _own_checkpoint(config)
    return read_tokenizer(source) if source else None


def inherit(config: dict[str, Any], typed: dict[str, str]) -> None:
    """Put that model's architecture and vocabulary size into `config`, under whatever was `typed`."""
    source = folder(config, weights=False)
    stored = ModelConfig.read(source) if source else None
    if source and stored:
        config["model"] = _architecture(source, stored, config["model"], set(typed))
        data = config["data"]
        is_from_recipe = data.get("vocab_size") and typed.get("data.vocab_size", "null") == "null"
        if is_from_recipe and stored.has_tokenizer and not data.get("tokenizer"):
            data["vocab_size"] = stored.vocab_size
        _inherit_vocabulary(source, stored, data)
        if data.get("tokenizer") == BPE and getattr(read_tokenizer(source), "name", None) != BPE:
            raise UserError(
                f"data.tokenizer=bpe would train a new tokenizer, which the weights of {source} do not know. Drop it."
            )
        if config["task"].get("chat") == AUTO:
            config["task"]["chat"] = stored.expects_chat(read_tokenizer(source))
        if not any(key.partition(".")[0] == "objective" for key in typed):
            if not stored.has_denoised and isinstance(instantiate(config["task"], "task"), PostTraining):
                raise UserError(
                    f"init_from={config['init_from']} is autoregressive, and cannot denoise yet. Train it with "
                    "recipe=adapt or recipe=sft first, or keep it as it is with objective=autoregressive."
                )
            _inherit_objective(source, stored, config["objective"])

    model = config["model"]
    if model["_target_"] == TRANSFORMER and "model.shift" not in typed:
        shift = _needs_shift(config, stored)
        if shift != model.get("shift", False):
            log.info(
                f"model.shift={str(shift).lower()} suits these weights and this objective, so it is used."
            )
            model["shift"] = shift


def _own_checkpoint(config: Mapping[str, Any]) -> Path | None:
    if config["run_dir"] is not None:
        run_dir = RunDir.of(config)
        for own in run_dir.own_checkpoints() or folders.finished(run_dir.root):
            with suppress(UserError):
                read_tokenizer(own)
                return own
    return None


def _architecture(
    source: Path, stored: ModelConfig, model: dict[str, Any], typed: set[str]
) -> dict[str, Any]:
    if typed & {"model", "model._target_"}:
        inherited = {key: value for key, value in stored.model.items() if model.get(key) == AUTO}
        if _is_users_subclass(model, stored):  # it is meant to add to that architecture
            inherited |= {
                key: value
                for key, value in stored.model.items()
                if key != "_target_" and (key not in model or "model" not in typed) and accepts(model, key)
            }
        return _overlaid(model | inherited, model, typed, "model")
    target = stored.model.get("_target_")
    if not stored.has_own_network and (target != model["_target_"] or stored.has_nested_code):
        raise UserError(
            f"{source} holds a {target}, and a stored file may not choose the code that runs. "
            "Name the architecture yourself, with model=NAME."
        )
    hidden = {key: model[key] for key, value in stored.model.items() if is_reference(value) and key in model}
    return _overlaid(stored.model | hidden, model, typed, "model")


def _is_users_subclass(model: dict[str, Any], stored: ModelConfig) -> bool:
    if model["_target_"].startswith("mdlm.") or not stored.has_own_network:
        return False
    ours, theirs = (locate_target(recipe["_target_"], "model") for recipe in (stored.model, model))
    return isinstance(theirs, type) and ours in theirs.__mro__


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


def _inherit_vocabulary(source: Path, stored: ModelConfig, data: dict[str, Any]) -> None:
    """A public model's mask is one of its tokens, and its embedding may have more rows than its tokenizer."""
    if "mask_id" not in data:
        return
    theirs = read_tokenizer(source)
    if theirs and theirs.vocab_size != stored.vocab_size and not data["vocab_size"]:
        data["vocab_size"] = stored.vocab_size
    is_same_size = data["vocab_size"] == stored.vocab_size or (theirs and not data["vocab_size"])
    if is_same_size and stored.vocabulary.mask_is_token and data["mask_id"] is None:
        data["mask_id"] = stored.mask_id


def _inherit_objective(source: Path, config: ModelConfig, objective: dict[str, Any]) -> None:
    """For when no objective was named: going on with another than the model's would be an accident."""
    stored = config.factorization
    if not config.has_denoised:
        return
    if (
        "block_size" in stored
        and objective["_target_"] == _MASKED_DIFFUSION
        and "block_size" not in objective
    ):
        log.info(f"These weights denoise blocks, so objective.block_size={stored['block_size']} is used.")
        objective["block_size"] = stored["block_size"]
    if stored != recipe_of(instantiate(objective, "objective").factorization):
        name = str(stored.get("_target_")).rpartition(".")[2]
        size = f" of {stored['block_size']}" if "block_size" in stored else ""
        raise UserError(
            f"{source} was trained with another objective than this run's default ({name}{size}). Say which to train "
            "with: objective=mdlm, objective=autoregressive, or objective=block objective.block_size=N."
        )


def check_vocabulary(source: Path, corpus: Corpus) -> None:
    stored = ModelConfig.read(source)
    theirs = read_tokenizer(source)
    ours = corpus.tokenizer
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
        message = (
            f"{source} has {stored.vocab_size} tokens and mask id {stored.mask_id}; the data has "
            f"{corpus.vocabulary.size} and {corpus.vocabulary.mask_id}. "
            f"Set data.vocab_size={stored.vocab_size} data.mask_id={stored.mask_id}."
        )
        if ours and not theirs:
            message += " It has no tokenizer, so for text name its own with data.tokenizer."
        raise UserError(message)


def _same_ids(one: Tokenizer, other: Tokenizer) -> bool:
    """True for a base and an instruct tokenizer that differ only in their template and end token."""
    ids = range(0, one.vocab_size, 7)
    return one.vocab_size == other.vocab_size and all(one.decode([i]) == other.decode([i]) for i in ids)
