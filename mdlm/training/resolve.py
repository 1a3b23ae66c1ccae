"""From the composed config, its overrides and what is stored, to the final config. Nothing later sees the overrides."""

import copy
import logging
import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mdlm.checkpoint.model import ENCODER, ModelConfig
from mdlm.config.command import Config
from mdlm.config.files import CONF, option_of
from mdlm.config.instantiate import check_component, check_group, instantiate
from mdlm.config.overrides import AUTO, is_automatic, is_demo_data, typed_values
from mdlm.config.settings import hub_settings
from mdlm.core.hub_client import Unreachable
from mdlm.data import Corpus, Files, Tokenizer, load_tokenizer
from mdlm.data.bpe import BPE, suitable_vocab_size
from mdlm.data.remote import is_remote
from mdlm.errors import UserError
from mdlm.hub.resume import stored_settings
from mdlm.training import init_checkpoint
from mdlm.training.components import check_without_data
from mdlm.training.derive import LENGTH_KEYS, derive, with_placeholders
from mdlm.training.stored_run import LEARNING_GROUPS, OBJECTIVE_PARTS, continue_with, find_stored_run
from mdlm.training.tasks import PostTraining

log = logging.getLogger(__name__)

_FINE_TUNING_RECIPES = ("sft", "sft_36b", "adapt", "dpo", "grpo", "distill")
_ONLY_FOR_DENOISING = (
    *(*OBJECTIVE_PARTS, "tweaks", "objective.complementary", "objective.min_rate", "data.weights"),
    *(
        "data.isolate_documents",
        "data.document_rows",
        "data.pack_conversations",
        "data.answer_tail",
        "data.vary_tail",
    ),
)
_DEFAULT_NOISE = {"masking": "linear", "time_sampling": "stratified", "weighting": "elbo"}
_BYTES_PER_TOKEN = 8  # on disk, with a margin: English takes about 4 as text, and less in Parquet or shards
_LARGEST_BATCH_TOKENS = 2**22  # that is ever derived


@dataclass(frozen=True)
class Resolved:
    config: Config
    corpus: Corpus
    derived: dict[str, Any]  # the values that were left to the rules, by dotted key


def resolve(
    composed: Config,
    overrides: list[str],
    corpus: Corpus | None = None,
    before_download: Callable[[Resolved], None] | None = None,
) -> Resolved:
    """A given `corpus` replaces the `data` group. `before_download` sees the run as a dry run would plan it."""
    config = copy.deepcopy(composed)
    typed = typed_values(overrides)
    for group in ("trainer", "save", "hub"):
        check_group(config[group], group)
    for group in (*LEARNING_GROUPS, "data"):
        check_component(config.get(group), group)

    # A run that exists, in its folder or on the Hub, continues with its own settings.
    _read_repo_variable(config, typed)
    stored = find_stored_run(config, typed, stored_settings(hub_settings(config), config["dry_run"]))
    if stored:
        config = continue_with(stored, config, typed)
    else:
        require_init_checkpoint(config, typed)
    has_saved = bool(stored and stored.settings)
    _prefer_typed_length(config["trainer"], typed)
    init_checkpoint.inherit(config, typed)

    # Mistakes are refused before any data is fetched.
    _choose_packing(config, typed)
    check_without_data(with_placeholders(config), needs_data_path=corpus is None)
    _warn_of_unused_groups(config, typed)
    if corpus is not None:
        return _derive(config, config, corpus)

    if before_download and downloads(config) and not config["dry_run"]:
        before_download(_with_corpus(config | {"dry_run": True}, typed, has_saved))
    if is_demo_data(config):
        log.info("This is the bundled demo text. Name your own with data.path=FILE_OR_FOLDER.")
    return _with_corpus(config, typed, has_saved)


def downloads(config: Mapping[str, Any]) -> dict[str, str]:
    """Return the data's remote addresses, by key."""
    data = config["data"] if isinstance(config["data"], dict) else {}
    return {f"data.{key}": data[key] for key in ("path", "val_path") if is_remote(str(data.get(key)))}


def _with_corpus(given: Config, typed: dict[str, str], has_saved: bool) -> Resolved:
    """Choose the tokenizer, and fetch and tokenise the data. A dry run gets a synthetic corpus for remote data."""
    config = copy.deepcopy(given)
    is_derived = is_automatic(typed) and not has_saved
    if not has_saved:
        _limit_download(config)
    _choose_bpe(config, by_default=is_derived)
    corpus = open_corpus(config, _tokenizer_to_check(config, typed))
    if is_derived and not any(source.is_chat for source in corpus.sources.values()):
        _choose_time_sampling(config, typed)
    return _derive(given, config, corpus)


def _derive(given: Config, config: Config, corpus: Corpus) -> Resolved:
    source = init_checkpoint.folder(config)
    final = derive(config, corpus, ModelConfig.read(source) if source else None)
    return Resolved(final, corpus, _differences(given, final))


def _read_repo_variable(config: Config, typed: dict[str, str]) -> None:
    """A variable that was exported for another tool must not send a run anywhere, except from a rented machine."""
    repo_id = os.environ.get("HF_REPO_ID")
    if not repo_id or config["hub"].get("repo_id") or "hub.repo_id" in typed:
        return
    if {"JOB_ID", "ACCELERATOR"} <= os.environ.keys():  # Hugging Face Jobs sets both
        config["hub"]["repo_id"] = repo_id
    else:
        log.info("$HF_REPO_ID is set, but only hub.repo_id says where a run is uploaded.")


def open_corpus(config: Config, tokenizer: Tokenizer | None = None) -> Corpus:
    data = instantiate(config["data"], "data")
    source = init_checkpoint.folder(config)
    start = ModelConfig.read(source) if source else None
    tokenizer = tokenizer or init_checkpoint.tokenizer(config)
    return instantiate(config["task"], "task").open_data(data, tokenizer, start, not config["dry_run"])


def _tokenizer_to_check(config: Config, typed: dict[str, str]) -> Tokenizer | None:
    """A dry run's synthetic corpus must fit the named tokenizer. Our own recipes do, and so are planned offline."""
    name = config["data"].get("tokenizer")
    is_our_recipe = (CONF / "recipe" / f"{typed.get('recipe', AUTO)}.yaml").exists()
    is_ours = is_our_recipe and not typed.keys() & {"data", "data.tokenizer", "data.vocab_size"}
    if config["dry_run"] and name not in (None, BPE) and not is_ours:
        with suppress(Unreachable):
            return load_tokenizer(name)
    return None


def require_init_checkpoint(config: Config, typed: dict[str, str]) -> None:
    recipe = typed.get("recipe")
    if recipe not in _FINE_TUNING_RECIPES or config["init_from"] or config["resume_from"]:
        return
    if recipe == "sft_36b" and config["dry_run"]:  # it names its architecture, so it needs no weights
        return
    raise UserError(
        f"recipe={recipe} fine-tunes a model, and none is named. Add init_from=RUN_OR_MODEL, "
        "or drop the recipe to train from random weights."
    )


def _prefer_typed_length(trainer: dict[str, Any], typed: dict[str, str]) -> None:
    """A length on the command line replaces the recipe's, in whichever unit that is."""
    named = [key for key in LENGTH_KEYS if typed.get(f"trainer.{key}", "null") != "null"]
    if len(named) > 1:
        raise UserError(f"Set trainer.{named[0]} or trainer.{named[1]}: one of them, not both.")
    if named:
        trainer.update({key: None for key in LENGTH_KEYS if key not in named})


def _warn_of_unused_groups(config: Config, typed: dict[str, str]) -> None:
    if isinstance(instantiate(config["task"], "task"), PostTraining):
        for key in typed:
            if key.startswith(_ONLY_FOR_DENOISING):
                log.warning(f"This task makes its own sequences and masks, so {key} has no effect.")
        return
    for part in OBJECTIVE_PARTS:
        if part in typed and config[part] not in config["objective"].values():
            log.warning(f"This objective masks nothing at random, so {part} has no effect.")


def _choose_packing(config: Config, typed: dict[str, str]) -> None:
    """Chat is packed, except under a recipe whose batch size counts conversations, or with absolute positions.

    With those, a packed conversation would be learnt at other positions than it is asked at.
    """
    model = config["model"]
    has_absolute_positions = model["_target_"] == ENCODER or model.get("learned_positions")
    if config["data"].get("pack_conversations", False) is None and (
        has_absolute_positions or typed.get("recipe", AUTO) not in (AUTO, "sft")
    ):
        config["data"]["pack_conversations"] = False


def _limit_download(config: Config) -> None:
    """Have a run of a known length fetch no more of a remote dataset than it can read."""
    files = instantiate(config["data"], "data")
    trainer = config["trainer"]
    if not isinstance(files, Files) or files.max_gb or not is_remote(files.path):
        return
    step_tokens = _LARGEST_BATCH_TOKENS
    if isinstance(trainer["batch_size"], int) and isinstance(trainer["seq_len"], int):
        step_tokens = trainer["batch_size"] * trainer["seq_len"]
    if tokens := trainer["tokens"] or (trainer["steps"] or 0) * step_tokens:
        config["data"]["max_gb"] = math.ceil(int(tokens) * _BYTES_PER_TOKEN / 1e9)


def _choose_bpe(config: Config, by_default: bool) -> None:
    """Give raw text a BPE, and a BPE a size that suits the text. All models of a sweep then share it."""
    data = config["data"]
    files = instantiate(data, "data")
    if not isinstance(files, Files) or init_checkpoint.folder(config, weights=False):
        return
    if files.tokenizer == BPE and files.vocab_size:
        return
    if files.tokenizer != BPE and (files.tokenizer or not by_default):
        return
    if (text_bytes := files.raw_text_bytes(download=not config["dry_run"])) is None:
        return
    data.update(tokenizer=BPE, vocab_size=files.vocab_size or suitable_vocab_size(text_bytes))


def _choose_time_sampling(config: Config, typed: dict[str, str]) -> None:
    """Pretrain on raw text at mostly middling times, unless the user has had any say in the noise."""
    groups = ("objective", *OBJECTIVE_PARTS)
    is_untouched = all(config[group] == option_of(group, name) for group, name in _DEFAULT_NOISE.items())
    is_typed = any(key.startswith(groups) for key in typed)
    if is_untouched and not is_typed and config["data"].get("tokenizer") == BPE and not config["init_from"]:
        config["time_sampling"] = option_of("time_sampling", "bell")
        config["objective"]["time_sampling"] = config["time_sampling"]


def _differences(given: Config, final: Config) -> dict[str, Any]:
    chosen = {} if final["time_sampling"] == given["time_sampling"] else {"time_sampling": "bell"}
    return chosen | {
        f"{group}.{key}": value
        for group in ("task", "data", "model", "trainer", "optimizer", "lr_schedule")
        for key, value in final[group].items()
        if value != given[group].get(key) and not isinstance(given[group].get(key), int | float)
    }
