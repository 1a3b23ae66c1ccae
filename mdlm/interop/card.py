"""The model card of an export, and the record of training that it is written from. Neither shows a path or a secret."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import huggingface_hub
import jinja2
import yaml

from mdlm import __version__
from mdlm.checkpoint.checksums import Checksum
from mdlm.checkpoint.folders import MANIFEST, STEPS, Manifest
from mdlm.checkpoint.model import ModelConfig
from mdlm.checkpoint.run_record import own_checkpoints
from mdlm.config.stored import holds_run, read_config
from mdlm.core.hub_client import is_repo_id, split_revision
from mdlm.core.metrics import iter_metrics
from mdlm.core.outputs import read_versioned, write_versioned

CARD = "README.md"
RECORD = "training.json"
_FORMAT = ("mdlm-release", 1)
_WITHHELD = "(withheld)"
_GROUPS = (
    "task",
    "adapter",
    "objective",
    "masking",
    "time_sampling",
    "weighting",
    "optimizer",
    "lr_schedule",
    "curriculum",
)
_KEYS = """init_from resume_from seed data.path data.val_path data.tokenizer data.weights data.isolate_documents
    trainer.steps trainer.epochs trainer.batch_size trainer.seq_len trainer.grad_clip trainer.ema_decay
    data.pack_conversations hardware.precision""".split()  # noqa: SIM905
_PLACES = ("init_from", "resume_from", "data.path", "data.val_path", "data.tokenizer")
_MAX_DEPTH = 8
_TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), trim_blocks=True)
_TEMPLATES.filters["commas"] = "{:,}".format


@dataclass(frozen=True)
class History:
    """How a model was trained, as far as that is on record and fit to publish."""

    recipe: dict[str, Any] = field(default_factory=dict)  # by dotted key
    tokens: int | None = None
    nelbo: float | None = None
    nelbo_stderr: float | None = None
    bits_per_byte: float | None = None
    chat: bool = False  # conversations were among its data
    planned_steps: int | None = None  # the length of its run, if the weights are from before the end
    card: Checksum | None = None  # of README.md as it was written, so that an upload can tell an edited one

    @staticmethod
    def of(source: Path, step: int) -> "History":
        """Find the history of a model in an earlier export, in the run folder around it, or in its manifest."""
        if (source / RECORD).exists():
            earlier = History.read(source)
            return replace(earlier, recipe=_recipe(earlier.recipe))
        source = source.resolve()
        if not (source / MANIFEST).exists():
            is_final_model = source.name == "model" and holds_run(source.parent)
            # The run may have been lengthened since, and not got there.
            return _of_run(source.parent, step, {STEPS: step}) if is_final_model else History()
        manifest = Manifest.read(source)
        run = source.parent.parent
        if source in own_checkpoints(run, run / "checkpoints"):
            history = _of_run(run, step, manifest.settings)
        else:
            history = History(_recipe(manifest.settings), _tokens(manifest.settings, step), manifest.nelbo)
        steps = manifest.settings.get(STEPS)
        return replace(history, planned_steps=steps if steps != step else None)

    @staticmethod
    def read(folder: Path) -> "History":
        return read_versioned(folder / RECORD, *_FORMAT, History)

    def write(self, folder: Path) -> None:
        write_versioned(folder / RECORD, *_FORMAT, asdict(self))


def model_card(config: ModelConfig, history: History, parameters: int, dtype: str, layout: str | None) -> str:
    """Return the card. Text from a config appears only as YAML, in its header or inside a code block.

    `layout` is None for an export that transformers cannot read.
    """
    factorization = config.factorization
    is_causal = (
        str(factorization.get("_target_")).endswith(".NextToken") or factorization.get("block_size") == 1
    )
    kind = "autoregressive" if is_causal else "masked diffusion"
    header: dict[str, Any] = {}
    if layout:
        header["library_name"] = "peft" if config.adapter else "transformers"
    header["tags"] = ["mdlm", kind.replace(" ", "-")]
    if "/" in (base := str(history.recipe.get("init_from"))):
        header["base_model"] = base
    model = {key: value for key, value in config.model.items() if key != "config"}  # an encoder's is long
    settings = _public({"model": model, "factorization": factorization}) | history.recipe
    recipe = yaml.safe_dump(settings, sort_keys=False)
    backticks = max([2, *map(len, re.findall("`+", recipe))])
    return _TEMPLATES.get_template("card.md.jinja").render(
        header=yaml.safe_dump(header, sort_keys=False),
        kind=kind,
        config=config,
        history=history,
        parameters=parameters,
        dtype=dtype,
        layout=layout,
        is_over_causal=layout == "original" and not config.vocabulary.mask_is_token,
        recipe=recipe,
        fence="`" * (backticks + 1),
        version=__version__,
    )


def public_place(name: str) -> str:
    """Return `name` if it is built in or on the Hub. A repo's id looks like a path, so the Hub's cache must know it."""
    if re.fullmatch(r"bytes|bundled:\w+|hf://datasets/[\w./@*-]+", name):
        return name
    if is_repo_id(name, needs_owner=False) and not Path(name).exists():
        for file in ("config.json", "tokenizer.json"):
            if isinstance(huggingface_hub.try_to_load_from_cache(name, file), str):
                return name
    return _WITHHELD


def public_name(name: str) -> str | None:
    """Return a model's name if it is on the Hub, without any revision."""
    repo_id, _ = split_revision(name)
    return None if public_place(repo_id) == _WITHHELD else repo_id


def _public(value: Any, key: str = "", depth: int = 0) -> Any:
    """Keep numbers, fractions, class names and short words. Other text may be a path or a secret."""
    if isinstance(value, int | float | None):
        return value
    if isinstance(value, Mapping) and depth < _MAX_DEPTH:
        return {str(name): _public(item, str(name), depth + 1) for name, item in value.items()}
    if isinstance(value, list) and depth < _MAX_DEPTH:
        return [_public(item, key, depth + 1) for item in value]
    if key in _PLACES:
        return public_place(str(value))
    pattern = r"[\w.]+" if key.endswith("_target_") else r"[a-z][a-z0-9_]{0,19}|x?\d+(/\d+)?"
    return value if isinstance(value, str) and re.fullmatch(pattern, value) else _WITHHELD


def _of_run(run: Path, step: int, settings: Mapping[str, Any]) -> History:
    """Read a run's metrics and config. `settings` are the weights' own, and override those of the latest start."""
    metrics: dict[str, Any] = {}
    chat = False
    for record in iter_metrics(run):
        if record["step"] <= step and "train/loss_without_tail" in record:
            chat = True
        if record["step"] == step:
            metrics = record
    recipe = _recipe(_by_dotted_key(read_config(run)) | dict(settings))
    return History(
        recipe,
        tokens=metrics.get("tokens") or _tokens(recipe, step),
        nelbo=metrics.get("val/nelbo"),
        nelbo_stderr=metrics.get("val/nelbo_stderr"),
        bits_per_byte=metrics.get("val/bits_per_byte"),
        chat=chat,
    )


def _by_dotted_key(config: Mapping[str, Any]) -> dict[str, Any]:
    groups = [config.get(group) for group in _GROUPS]  # the objective holds copies of three of them
    dotted: dict[str, Any] = {}
    for name, node in config.items():
        if isinstance(node, Mapping):
            dotted |= {f"{name}.{key}": value for key, value in node.items() if value not in groups}
        else:
            dotted[name] = node
    return dotted


def _recipe(settings: Mapping[str, Any]) -> dict[str, Any]:
    keys = [*_KEYS, *(key for group in _GROUPS for key in settings if key.startswith(f"{group}."))]
    return _public(
        {key: settings[key] for key in keys if settings.get(key) is not None and "_partial_" not in key}
    )


def _tokens(settings: Mapping[str, Any], step: int) -> int | None:
    """Count the tokens up to `step`. The settings tell that only under a constant curriculum."""
    batch_size = settings.get("trainer.batch_size")
    seq_len = settings.get("trainer.seq_len")
    is_constant = str(settings.get("curriculum._target_")).endswith(".Constant")
    if is_constant and isinstance(batch_size, int) and isinstance(seq_len, int):
        return step * batch_size * seq_len
    return None
