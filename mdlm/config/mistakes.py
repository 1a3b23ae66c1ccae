"""Says what is wrong with a command line, and how to mend it."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

import hydra
from hydra import errors
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from mdlm.config.files import CONF, initialised
from mdlm.errors import UserError, did_you_mean

_HYDRA_FLAGS = (
    *("--multirun", "-m", "--run", "-r", "--cfg", "-c", "--resolve", "--package", "-p", "--info", "-i"),
    *("--config-dir", "-cd", "--config-path", "-cp", "--config-name", "-cn"),
    *("--hydra-help", "--shell-completion", "-sc", "--version"),
)


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn Hydra's and OmegaConf's complaints into a `UserError`."""

    try:
        yield
    except errors.MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if group in ("hydra/launcher", "hydra/sweeper"):
            raise UserError(
                f"{group}={option} is not installed. {did_you_mean(option, error.options or [])} "
                "For joblib, submitit and Optuna, run pip install -e '.[sweeps]' in the checkout."
            ) from None
        if not error.options:
            raise UserError(str(error).split("\n\n")[0]) from None
        raise UserError(
            f"{group}={option} is not an option. {did_you_mean(option, error.options)} "
            f"(--config-dir FOLDER adds your own FOLDER/{group}/{option}.yaml.)"
        ) from None
    except errors.OverrideParseException as error:
        raise UserError(
            f"Cannot read the argument {error.override!r}. Write key=value, and put a value with spaces or "
            f"punctuation in quotes: \"key='a, b'\". See mdlm {name} --help."
        ) from None
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key}= is required. See mdlm {name} --help.") from None
    except (errors.HydraException, OmegaConfBaseException, YAMLError) as error:
        if listed := re.match(r"Ambiguous value for argument '(.*)'", str(error)):
            raise UserError(
                f"{listed[1]} gives several values. For a sweep add -m; for a list write 'key=[a,b]'; "
                "for text write \"key='a,b'\"."
            ) from None
        if unknown := re.match(r"Could not override '([^']+)'", str(error)):
            raise UserError(_unknown_key(name, unknown[1], error.__cause__)) from None
        cause = f": {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
        raise UserError(str(error).split("\n    full_key")[0].strip() + cause) from None


def check_flags(name: str, words: list[str]) -> None:
    for flag in (word.partition("=")[0] for word in words if word.startswith("-")):
        if flag not in _HYDRA_FLAGS:
            keys = _ending_in(flag.strip("-").replace("-", "_"), _dotted(_defaults(name))) or ["key"]
            raise UserError(f"{flag} is not a flag. Write {keys[0]}=VALUE; see mdlm {name} --help.")


def idle_keys(overrides: Iterable[str], idle: Collection[str]) -> Iterator[str]:
    """Yield the typed keys that lie under `idle`, which a command inherits and does not read. A null is no request."""
    for key, _, value in (word.lstrip("+").partition("=") for word in overrides):
        if value != "null" and any(f"{key}.".replace("/", ".").startswith(f"{name}.") for name in idle):
            yield key


def refuse_idle(overrides: Iterable[str], idle: Collection[str], why: str) -> None:
    if key := next(idle_keys(overrides, idle), None):
        raise UserError(f"{key}= has no effect: {why}. Drop it.")


def _unknown_key(name: str, key: str, cause: BaseException | None) -> str:

    parent = getattr(cause, "parent_node", None)
    defaults = _defaults(name)
    prefix, dot, wrong = str(getattr(cause, "full_key", None) or key).rpartition(".")
    if prefix and (having := _options_with(wrong, [prefix.partition(".")[0]])):
        return (
            f"Unknown key {key}. It comes with {' or '.join(having)}. If the chosen class takes it too, "
            f"or a sweep varies {prefix.partition('.')[0]}, write ++{key}=..."
        )
    siblings = list(map(str, parent if isinstance(parent, DictConfig) else defaults))
    hint = key_hint(prefix + dot + wrong, siblings, defaults)
    if "_target_" in siblings:
        hint += f" (+{key}=... adds a key.)"
    return f"Unknown key {key}. {hint}"


def key_hint(key: str, siblings: Collection[str], config: Mapping[str, Any]) -> str:
    """Suggest the key that was meant: the same name in another group, or else a similar name."""
    prefix, dot, wrong = key.rpartition(".")
    others = [other for other in _dotted(config) if other != key]
    siblings = [name for name in siblings if not name.startswith("_") and name != "hydra"]
    if elsewhere := _ending_in(wrong, others):
        return f"Did you mean {' or '.join(map(as_group, elsewhere))}?"
    if not get_close_matches(wrong, siblings):
        if near := get_close_matches(wrong, {other.rpartition(".")[2] for other in others}, n=1, cutoff=0.8):
            return f"Did you mean {' or '.join(_ending_in(near[0], others))}?"
        if not prefix and (having := _options_with(wrong, config)):
            return f"{' or '.join(having)} has one of that name; docs/keys.md gives it in full."
    return did_you_mean(wrong, siblings, prefix + dot)


def as_group(key: str) -> str:
    """Spell a key as its option is chosen, if it is a group within a group: task.loss gives task/loss."""
    group = key.replace(".", "/")
    return group if (CONF / group).is_dir() else key


def _options_with(name: str, groups: Iterable[str]) -> list[str]:
    line = re.compile(rf"^ *{re.escape(name)}:", re.MULTILINE)
    files = (file for group in groups for file in sorted((CONF / group).glob("*.yaml")))
    return [f"{file.parent.name}={file.stem}" for file in files if line.search(file.read_text("utf-8"))]


def _defaults(name: str) -> Any:

    with initialised():
        return OmegaConf.to_container(hydra.compose(name))


def _dotted(node: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in node.items():
        yield f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")


def _ending_in(last: str, keys: Iterable[str]) -> list[str]:
    """Return the dotted keys that end in `last`, the shallowest first: `lr` gives optimizer.lr."""
    return sorted((key for key in keys if f".{key}".endswith(f".{last}")), key=lambda key: key.count("."))
