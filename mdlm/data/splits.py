"""The splits of a dataset: as its card or `save_to_disk` declares them, or else by the words of each path."""

import functools
import json
import posixpath
import re
from collections.abc import Sequence
from typing import Any

from mdlm.data.corpus import VALIDATION
from mdlm.data.decoding import read_text
from mdlm.data.listing import Listing
from mdlm.errors import UserError, did_you_mean

Splits = dict[str, list[str]]  # the files of each

TRAIN = "train"
TEST = "test"
_CARD = "README.md"
_SAVED_SPLITS = "dataset_dict.json"
_VALIDATION_WORDS = ("val", "valid", "validation", "eval", "dev", "heldout", "held-out", "holdout")


def has_phrase(name: str, phrase: str) -> bool:
    """Match whole words only: medieval.bin has no val, and val2.bin has."""
    return _words(phrase) in _words(name)


def is_validation(name: str) -> bool:
    return any(has_phrase(name, word) for word in _VALIDATION_WORDS)


def split_of(name: str) -> str:
    """Return what the words of a file's path, or of a split's name, say that it is for."""
    if is_validation(name):
        return VALIDATION
    return TEST if has_phrase(name, TEST) else TRAIN


def declared_splits(listing: Listing, names: Sequence[str], config: str | None) -> Splits | None:
    """Return the files of each split, or None if the dataset declares none."""
    configs, default = _configs(listing)
    if not configs and config:
        raise UserError(f"{listing.origin} has no card that lists configs. Drop config={config}.")
    if configs and not (config or default):
        raise UserError(
            f"{listing.origin} has several configs, and none is the default. Set data.config (config for "
            f"prepare), or name the files with a pattern. Choose from: {', '.join(configs):.1000}."
        )
    if config and config not in configs:
        raise UserError(f"{listing.origin} has no config {config}. {did_you_mean(config, configs):.1000}")
    if configs:
        return _splits_of_config(configs[config or str(default)], names)
    if _SAVED_SPLITS in listing.names:
        splits = _saved(listing, _SAVED_SPLITS, "splits")
        return {split: [name for name in names if name.startswith(f"{split}/")] for split in splits}
    return None


def describing_files(listing: Listing) -> list[str]:
    """Return the files that declare a dataset's splits, which a copy of it needs."""
    names = [_SAVED_SPLITS, _CARD] if _configs(listing)[0] else [_SAVED_SPLITS]
    return [name for name in names if name in listing.names]


def stale_arrow_files(listing: Listing) -> set[str]:
    """Return what lies in a folder of `save_to_disk` and is not its data: caches of `map`, and earlier saves."""
    arrow = {name for name in listing.names if name.endswith(".arrow")}
    stale = set()
    for folder in set(map(posixpath.dirname, arrow)):
        if (state := posixpath.join(folder, "state.json")) in listing.names:
            own = {posixpath.join(folder, file["filename"]) for file in _saved(listing, state, "_data_files")}
            if missing := sorted(own - arrow):
                raise UserError(f"{listing.origin} lacks {missing[0]}, which {state} lists. Copy it again.")
            stale |= {name for name in arrow - own if posixpath.dirname(name) == folder}
    return stale


def _configs(listing: Listing) -> tuple[dict[str, Any], Any]:
    """Return the configs that a dataset's card lists, and the name of the default."""
    if not listing.whole or _CARD not in listing.names:
        return {}, None
    listing.fetch([_CARD])
    card = (listing.root / _CARD).read_text(encoding="utf-8-sig", errors="replace")
    if not card.lstrip().startswith("---") or "configs:" not in card:
        return {}, None  # which spares the import
    try:
        return _parse_card(card)
    except Exception as error:  # of YAML, of the Hub's client or of `datasets`
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"The card of {listing.origin} cannot be read: {cause}. Name the files.") from None


@functools.lru_cache(maxsize=8)
def _parse_card(card: str) -> tuple[dict[str, Any], Any]:
    from datasets.utils.metadata import MetadataConfigs
    from huggingface_hub import DatasetCard

    configs = MetadataConfigs.from_dataset_card_data(DatasetCard(card, ignore_metadata_errors=True).data)
    # YAML reads a year as a number.
    return {str(name): config for name, config in configs.items()}, configs.get_default_config_name()


def _splits_of_config(config: dict[str, Any], names: Sequence[str]) -> Splits:
    from datasets.data_files import sanitize_patterns
    from fsspec.utils import glob_translate

    folder = config.get("data_dir") or "."

    def matching(patterns: Sequence[str]) -> list[str]:
        paths = [posixpath.normpath(posixpath.join(folder, pattern)) for pattern in patterns]
        return list(filter(re.compile("|".join(map(glob_translate, paths))).match, names))

    if config.get("data_files"):
        return {split: matching(each) for split, each in sanitize_patterns(config["data_files"]).items()}
    splits: Splits = {}
    for name in matching(["**"]):
        splits.setdefault(split_of(posixpath.relpath(name, folder)), []).append(name)
    return splits


def _saved(listing: Listing, name: str, key: str) -> Any:
    listing.fetch([name])
    try:
        return json.loads(read_text(listing.root / name))[key]
    except (json.JSONDecodeError, KeyError, TypeError):
        raise UserError(f"{listing.root / name} is not as save_to_disk writes it. Save it again.") from None


def _words(text: str) -> str:
    return " ".join(["", *re.findall(r"[^\W\d_]+|\d+", text.lower()), ""])
