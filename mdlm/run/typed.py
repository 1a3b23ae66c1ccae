"""Where what was typed on the command line overrules more than its own key, and what was left untyped."""

import logging
from collections.abc import Iterable
from typing import Any

from mdlm.config.instantiate import check_group
from mdlm.run import origin
from mdlm.run.setup import Setup

log = logging.getLogger(__name__)

_FINE_TUNING = ("recipe=sft", "recipe=sft_36b", "recipe=adapt")


def typed_keys(overrides: Iterable[str]) -> set[str]:
    """A null asks for the default, except in `model`, where it must overrule a stored architecture."""
    typed = ((key.lstrip("+"), value) for key, _, value in (each.partition("=") for each in overrides))
    return {key for key, value in typed if value != "null" or key.startswith("model.")}


def apply_typed(config: dict[str, Any], typed: set[str]) -> dict[str, Any]:
    for group in ("trainer", "save", "hub"):
        check_group(config.get(group, {}), group)
    for one, other in (("steps", "epochs"), ("epochs", "steps")):
        if f"trainer.{one}" in typed and f"trainer.{other}" not in typed:
            config["trainer"][other] = None  # the recipe's length gives way
    config["model"] = origin.architecture(config, typed)
    if "data.vocab_size" not in typed:
        origin.inherit_vocab_size(config)
    return config


def check_typed(setup: Setup, typed: set[str]) -> None:
    if setup.origin and not any(key.partition(".")[0] == "objective" for key in typed):
        origin.check_objective(setup.origin, setup.objective.factorization)
    if setup.origin and "optimizer.lr" not in typed:
        origin.check_rate(setup.origin, setup.config)
    for group in sorted(typed & set(setup.unused_groups())):
        log.warning(f"This objective masks nothing at random, so {group} has no effect.")


def warn_of_random_weights(config: dict[str, Any], overrides: list[str]) -> None:
    recipe = next((word for word in overrides if word in _FINE_TUNING), None)
    if recipe and config["init_from"] is None and config["resume_from"] is None:
        log.warning(
            f"{recipe} is for fine-tuning, but init_from is not set, so this run trains from random weights. "
            "If that is not meant, stop it, and add init_from=MODEL with a new run_dir."
        )


def name_demo_settings(setup: Setup, typed: set[str]) -> None:
    """For a user's own data, which they may not suit."""
    settings = {"optimizer.lr": setup.config["optimizer"].get("lr")}
    if not setup.origin and "model._target_" not in typed:
        settings = {"model": "tiny"} | settings
    inherited = [f"{key}={value}" for key, value in settings.items() if key not in typed]
    if inherited and "recipe" not in typed:
        log.info(
            f"With no recipe=, the demo's settings apply, tuned for short runs on bytes: {' '.join(inherited)}. "
            "See docs/configuration.md#recipes."
        )
