"""What a command line sets, as opposed to what it leaves to the defaults."""

from collections.abc import Iterable
from typing import Any

from mdlm.config.stored import has_key, holds_run, read_config

AUTO = "auto"  # the value of a key that is derived, and the name of the recipe that derives all
DEMO = "demo"  # the recipe that `auto` stands for without data
# Paths and names, whose values are taken as typed, and not as Hydra's grammar.
TRAIN_LITERAL_KEYS = (
    *("run_dir", "init_from", "resume_from", "save.dir", "hydra.sweep.dir", "tracker.aim.repo"),
    *("name", "group", "hub.repo_id", "model.embedding_from"),
    *("data.path", "data.val_path", "data.tokenizer", "data.stage_dir"),
    *("data.separator", "data.text_field", "data.config", "data.split", "data.val_split"),
)


def typed_values(overrides: Iterable[str]) -> dict[str, str]:
    """Map each overridden key or group to the text that it was given. A later override wins."""
    typed = {}
    for override in overrides:
        key, _, value = override.partition("=")
        typed[key.lstrip("+~").replace("/", ".")] = value
    return typed


def is_demo_data(config: dict[str, Any]) -> bool:
    data = config["data"]
    return isinstance(data, dict) and str(data.get("path")).startswith("bundled:")


def stored_config_of(arguments: list[str]) -> dict[str, Any]:
    """Return the stored config of the run that these arguments continue, if any."""
    run_dir = typed_values(arguments).get("run_dir")
    return read_config(run_dir) if run_dir else {}


def with_stored_keys(arguments: list[str], stored: dict[str, Any]) -> list[str]:
    """Let Hydra set keys that only the stored run's options have, such as objective.block_size."""

    def forced(word: str) -> str:
        key = word.partition("=")[0]
        return f"++{word}" if "=" in word and "." in key and has_key(stored, key) else word

    return list(map(forced, arguments))


def names_recipe(overrides: list[str]) -> bool:
    return typed_values(overrides).get("recipe", AUTO) != AUTO


def is_automatic(typed: dict[str, str]) -> bool:
    return typed.get("recipe", AUTO) in (AUTO, DEMO)


def with_recipe(overrides: list[str], config: dict[str, Any], chosen: str | None) -> list[str]:
    """Add the recipe that applies to `overrides` that name none. They compose `config`, with the recipe `chosen`.

    `recipe=auto` derives a run from the user's data. Without any, it stands for a whole run that suits the hardware.
    """
    if chosen is None or holds_run(str(config["run_dir"])):
        return overrides  # a run that continues has its recipe
    if chosen == AUTO and is_demo_data(config):
        hardware = config["hardware"]
        is_named_gpu = (
            isinstance(hardware, dict) and hardware.get("accelerator") and hardware["device"] != "cpu"
        )
        chosen = "slm388" if is_named_gpu else DEMO
    return [f"recipe={chosen}", *(word for word in overrides if not word.startswith("recipe="))]
