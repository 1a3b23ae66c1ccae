"""How a stored model was trained, as far as that is on record and fit to publish."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydantic

from mdlm.checkpoint import folders
from mdlm.checkpoint.run_record import own_checkpoints
from mdlm.config.stored import holds_run, read_config
from mdlm.core.hub_client import is_repo_id
from mdlm.core.metrics import iter_metrics
from mdlm.core.outputs import read_versioned, write_versioned
from mdlm.errors import UserError

RECORD = "training.json"
_FORMAT, _VERSION = "mdlm-release", 1
WITHHELD = "(withheld)"
_GROUPS = ("objective", "masking", "time_sampling", "weighting", "optimizer", "lr_schedule", "curriculum")
_KEYS = """init_from resume_from seed data.path data.val_path data.tokenizer data.weights data.isolate_documents
    trainer.steps trainer.epochs trainer.batch_size trainer.seq_len trainer.grad_clip trainer.ema_decay
    data.pack_conversations hardware.precision""".split()  # noqa: SIM905
_PLACES = ("init_from", "resume_from", "data.path", "data.val_path", "data.tokenizer")
_MAX_DEPTH = 8


@dataclass(frozen=True)
class History:
    recipe: dict[str, Any] = field(default_factory=dict)  # by dotted key
    tokens: int | None = None
    nelbo: float | None = None
    nelbo_stderr: float | None = None
    bits_per_byte: float | None = None
    chat: bool = False  # conversations were among its data
    planned_steps: int | None = None  # the length of its run, if the weights are from before the end
    card: list[int] | None = None  # in a release: the size and CRC-32 of README.md as it was written

    @staticmethod
    def of(source: Path, step: int) -> "History":
        """From an earlier release, else from the run folder around `source`, else from its manifest."""
        if (source / RECORD).exists():
            earlier = History.read(source)
            return dataclasses.replace(earlier, recipe=_recipe(earlier.recipe))
        source = source.resolve()
        if not (source / folders.MANIFEST).exists():
            run = source.parent
            is_final = source.name == "model" and holds_run(run)
            # The run may have been lengthened since, and not got there.
            return _of_run(run, step, {folders.STEPS: step}) if is_final else History()
        manifest, run = folders.Manifest.read(source), source.parent.parent
        if source in own_checkpoints(run, run / "checkpoints"):
            history = _of_run(run, step, manifest.settings)
        else:
            history = History(_recipe(manifest.settings), _tokens(manifest.settings, step), manifest.nelbo)
        steps = manifest.settings.get(folders.STEPS)
        return dataclasses.replace(history, planned_steps=steps if steps != step else None)

    @staticmethod
    def read(folder: Path) -> "History":
        content = read_versioned(folder / RECORD, _FORMAT, _VERSION)
        try:
            return pydantic.TypeAdapter(History).validate_python(content)
        except pydantic.ValidationError:
            raise UserError(f"{folder / RECORD} is damaged. Restore it from a copy, or delete it.") from None

    def write(self, folder: Path) -> None:
        write_versioned(folder / RECORD, _FORMAT, _VERSION, dataclasses.asdict(self))


def _of_run(run: Path, step: int, settings: Mapping[str, Any]) -> History:
    """`settings` are the weights' own, which beat those of the run's latest start."""
    metrics: dict[str, Any] = {}
    chat = False
    for record in iter_metrics(run):
        chat |= record["step"] <= step and "train/loss_without_tail" in record
        if record["step"] == step:
            metrics = record
    recipe = _recipe(_by_dotted_key(read_config(run)) | dict(settings))
    figures: dict[str, Any] = {
        name: metrics.get(f"val/{name}") for name in ("nelbo", "nelbo_stderr", "bits_per_byte")
    }
    return History(recipe, metrics.get("tokens") or _tokens(recipe, step), chat=chat, **figures)


def public_place(name: str) -> str:
    """`name` if it is built in or on the Hub. A repo's id looks like a path, so the Hub's cache must know it."""
    from huggingface_hub import try_to_load_from_cache

    if re.fullmatch(r"bytes|bundled:\w+|hf://datasets/[\w./@*-]+", name):
        return name
    if is_repo_id(name, needs_owner=False) and not Path(name).exists():
        files = (try_to_load_from_cache(name, file) for file in ("config.json", "tokenizer.json"))
        return name if any(isinstance(file, str) for file in files) else WITHHELD
    return WITHHELD


def public(value: Any, key: str = "", depth: int = 0) -> Any:
    """Numbers, fractions, class names and short words stay. Other text may be a path or a secret."""
    if isinstance(value, int | float | None):
        return value
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        return {str(name): public(item, str(name), depth + 1) for name, item in value.items()}
    if isinstance(value, list) and depth < _MAX_DEPTH:
        return [public(item, key, depth + 1) for item in value]
    if key in _PLACES:
        return public_place(str(value))
    pattern = r"[\w.]+" if key.endswith("_target_") else r"[a-z][a-z0-9_]{0,19}|x?\d+(/\d+)?"
    return value if isinstance(value, str) and re.fullmatch(pattern, value) else WITHHELD


def _by_dotted_key(config: Mapping[str, Any]) -> dict[str, Any]:
    dotted = {key: value for key, value in config.items() if not isinstance(value, Mapping)}
    for group in config.keys() - dotted.keys():
        dotted |= {f"{group}.{key}": value for key, value in config[group].items()}
    parts = [config.get(group) for group in _GROUPS]  # the objective holds copies of three of them
    return {
        key: value for key, value in dotted.items() if not (isinstance(value, Mapping) and value in parts)
    }


def _recipe(settings: Mapping[str, Any]) -> dict[str, Any]:
    keys = [*_KEYS, *(key for group in _GROUPS for key in settings if key.startswith(f"{group}."))]
    chosen = {key: settings[key] for key in keys if settings.get(key) is not None and "_partial_" not in key}
    return public(chosen)


def _tokens(settings: Mapping[str, Any], step: int) -> int | None:
    """Only a constant curriculum's follow from the settings."""
    rows, length = settings.get("trainer.batch_size"), settings.get("trainer.seq_len")
    is_constant = str(settings.get("curriculum._target_")).endswith(".Constant")
    return step * rows * length if is_constant and isinstance(rows, int) and isinstance(length, int) else None
