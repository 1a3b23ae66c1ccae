"""How a stored model was trained, as far as that is on record and fit to publish."""

import dataclasses
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydantic
import yaml

from mdlm.checkpoint import folders
from mdlm.checkpoint.files import read_versioned, write_versioned
from mdlm.errors import UserError
from mdlm.hub_client import is_repo_id
from mdlm.tracking import read_metrics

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
    card: list[int] | None = None  # in a release: the size and CRC-32 of README.md as it was written

    @staticmethod
    def of(source: Path, step: int) -> "History":
        """From an earlier release, else from the run folder around `source`, else from its manifest."""
        if (source / RECORD).exists():
            earlier = History.read(source)
            return dataclasses.replace(earlier, recipe=_recipe(earlier.recipe))
        source, is_checkpoint = source.resolve(), (source / folders.MANIFEST).exists()
        run = source.parent.parent if is_checkpoint else source.parent
        home = "checkpoints" if is_checkpoint else "model"
        if source.is_relative_to(run / home) and (run / "run.json").exists():
            records = [record for record in read_metrics(run) if record["step"] <= step]
            metrics = next((record for record in records if record["step"] == step), {})
            chat = any("train/loss_without_tail" in record for record in records)
            figures: dict[str, Any] = {
                name: metrics.get(f"val/{name}") for name in ("nelbo", "nelbo_stderr", "bits_per_byte")
            }
            with suppress(OSError, yaml.YAMLError):
                recipe = _recipe(_by_dotted_key(yaml.safe_load((run / "config.yaml").read_bytes())))
                return History(recipe, metrics.get("tokens") or _tokens(recipe, step), chat=chat, **figures)
        if not is_checkpoint:
            return History()
        manifest = folders.Manifest.read(source)
        return History(_recipe(manifest.settings), _tokens(manifest.settings, step), manifest.nelbo)

    @staticmethod
    def read(folder: Path) -> "History":
        content = read_versioned(folder / RECORD, _FORMAT, _VERSION)
        try:
            return pydantic.TypeAdapter(History).validate_python(content)
        except pydantic.ValidationError:
            raise UserError(f"{folder / RECORD} is damaged. Restore it from a copy, or delete it.") from None

    def write(self, folder: Path) -> None:
        write_versioned(folder / RECORD, _FORMAT, _VERSION, dataclasses.asdict(self))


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
