"""Says what is wrong with a command line that Hydra cannot compose, and how to mend it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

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
    from hydra import errors
    from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
    from yaml import YAMLError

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
            keys = _ending_in(flag.strip("-").replace("-", "_"), _defaults(name)) or ["key"]
            raise UserError(f"{flag} is not a flag. Write {keys[0]}=VALUE; see mdlm {name} --help.")


def _unknown_key(name: str, key: str, cause: BaseException | None) -> str:
    from omegaconf import DictConfig

    parent, defaults = getattr(cause, "parent_node", None), _defaults(name)
    prefix, dot, wrong = str(getattr(cause, "full_key", None) or key).rpartition(".")
    group, line = prefix.partition(".")[0], re.compile(rf"^ *{re.escape(wrong)}:", re.MULTILINE)
    files = sorted((CONF / group).glob("*.yaml")) if group else []
    if having := [f"{group}={file.stem}" for file in files if line.search(file.read_text(encoding="utf-8"))]:
        return (
            f"Unknown key {key}. It comes with {' or '.join(having)}. If the chosen class takes it too, "
            f"or a sweep varies {group}, write ++{key}=..."
        )
    if elsewhere := _ending_in(wrong, defaults):
        return f"Unknown key {key}. Did you mean {' or '.join(elsewhere)}?"
    siblings = list(map(str, parent if isinstance(parent, DictConfig) else defaults))
    hint = did_you_mean(wrong, [each for each in siblings if not each.startswith("_")], prefix + dot)
    return f"Unknown key {key}. {hint}" + f" (+{key}=... adds a key.)" * ("_target_" in siblings)


def _defaults(name: str) -> Any:
    import hydra
    from omegaconf import OmegaConf

    with initialised():
        return OmegaConf.to_container(hydra.compose(name))


def _ending_in(last: str, node: dict[str, Any], prefix: str = "") -> list[str]:
    """The dotted keys that end so, the shallowest first: `lr` gives optimizer.lr."""
    found = [prefix + key for key in node if f".{prefix}{key}".endswith(f".{last}")]
    for key, value in node.items():
        found += _ending_in(last, value, f"{prefix}{key}.") if isinstance(value, dict) else []
    return sorted(found, key=lambda key: key.count("."))
