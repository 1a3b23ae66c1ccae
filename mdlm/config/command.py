"""What every command shares: `--help`, Hydra's overrides, literal text, and one-line errors."""

import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from mdlm import console
from mdlm.config import multirun
from mdlm.errors import RankFailed, UserError, did_you_mean

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"

Config = dict[str, Any]
Main = Callable[[Config], Any]
# Spans a multirun. It gives what each job calls, and settings of Hydra's own by dotted key.
Sweeping = Callable[[multirun.Multirun], AbstractContextManager[tuple[Main, dict[str, Any]]]]


class Job(NamedTuple):
    overrides: list[str]
    choices: dict[str, str]  # the option of each group
    folder: Path


def run(
    name: str, main: Main, usage: str | None, literal: Collection[str] = (), sweeping: Sweeping | None = None
) -> None:
    """Compose conf/`name`.yaml with the command line, and call `main` with it as plain data.

    The values of the `literal` keys, such as prompts and paths, are taken as typed, not as Hydra's grammar.
    """
    arguments = sys.argv[1:]
    if "--help" in arguments or "-h" in arguments:
        print((usage or "").strip())
        return
    import hydra

    console.start_logging()
    if (
        str(Path.cwd()) not in sys.path
    ):  # as `python -m` does, so that `mdlm train` finds a user's classes too
        sys.path.append(str(Path.cwd()))
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises instead of printing

    failures: list[Exception] = []

    @contextmanager
    def reported() -> Iterator[None]:
        try:
            with _explained(name):
                yield
        except (UserError, RankFailed) as error:
            console.error(str(error))
            failures.append(error)

    plan = None

    def task(composed: Any) -> Any:
        # Reported here, since Hydra would add a line of its own; but a sweep's job may be in another process.
        with _explained(name) if plan else reported():
            return main(_plain(composed))

    task.__module__ = "__main__"  # makes Hydra read `config_path` as a folder
    typed = sys.argv
    overrides = [word for word in _quoted(arguments, literal) if re.match(r"~|[^-].*=", word)]
    flags = [word for word in arguments if not re.match(r"~|[^-].*=", word)]
    try:
        with reported(), ExitStack() as stack:
            if sweeping and (plan := multirun.read(CONF, name, flags, overrides)):
                main, settings = stack.enter_context(sweeping(plan))
                overrides += ["hydra.mode=MULTIRUN", *(_literal(*each) for each in settings.items())]
            sys.argv = [typed[0], *flags, *overrides]  # Hydra wants its flags on one side
            hydra.main(str(CONF), name, version_base="1.3")(task)()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        sys.argv = typed
    if failures:
        raise SystemExit(1)


def compose(name: str, overrides: Collection[str] = (), literal: Collection[str] = ()) -> Config:
    """The config that the command `name` would get from these overrides."""
    import hydra

    with _explained(name), _initialised():
        return _plain(hydra.compose(name, _quoted(list(overrides), literal)))


def choices(name: str, overrides: Collection[str] = ()) -> dict[str, str]:
    """The option that each group would take."""
    import hydra

    with _explained(name), _initialised():
        return _choices(hydra.compose(name, list(overrides), return_hydra_config=True).hydra)


def job() -> Job:
    """The one that is running."""
    from hydra.core.hydra_config import HydraConfig

    hydra = HydraConfig.get()
    return Job(list(hydra.overrides.task), _choices(hydra), Path(hydra.runtime.output_dir))


def unresolved_overrides() -> list[str]:
    """Those of the running job, with each `${...}` still in place."""
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import OmegaConf

    return list(map(str, OmegaConf.to_container(HydraConfig.get().overrides.task, resolve=False) or []))


def _initialised() -> AbstractContextManager[Any]:
    """Inside a command, Hydra already is."""
    import hydra
    from hydra.core.global_hydra import GlobalHydra

    if GlobalHydra.instance().is_initialized():
        return nullcontext()
    return hydra.initialize_config_dir(str(CONF), version_base="1.3")


def _choices(hydra: Any) -> dict[str, str]:
    chosen = hydra.runtime.choices.items()
    return {group: option for group, option in chosen if option and not group.startswith("hydra/")}


def _plain(composed: Any) -> Config:
    from omegaconf import OmegaConf

    config = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    assert isinstance(config, dict)
    return {str(key): value for key, value in config.items()}


def _quoted(arguments: list[str], literal: Collection[str]) -> list[str]:
    def quote(argument: str) -> str:
        key, equals, text = argument.partition("=")
        if not equals or key.lstrip("+") not in literal or text == "null":
            return argument
        if multirun.is_multirun(arguments) and ("," in text or "${" in text):  # lists and names arms
            return argument
        return _literal(key, text)

    return [quote(argument) for argument in arguments]


def _literal(key: str, value: object) -> str:
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", str(value))  # OmegaConf's escape
    text = re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text)  # Hydra's escape
    return f"{key}='{text}'"


@contextmanager
def _explained(name: str) -> Iterator[None]:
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
        raise UserError(f"{group}={option} is not an option. {did_you_mean(option, error.options)}") from None
    except errors.OverrideParseException as error:
        raise UserError(
            f"Cannot read the argument {error.override!r}. Write key=value, and put a value with spaces or "
            f"punctuation in quotes: \"key='a, b'\". See mdlm {name} --help."
        ) from None
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key}= is required. See mdlm {name} --help.") from None
    except (errors.HydraException, OmegaConfBaseException, YAMLError) as error:
        if unknown := re.match(r"Could not override '([^']+)'", str(error)):
            raise UserError(_unknown_key(name, unknown[1], error.__cause__)) from None
        cause = f": {str(error.__cause__).splitlines()[0]}" if error.__cause__ else ""
        raise UserError(str(error).split("\n    full_key")[0].strip() + cause) from None


def _unknown_key(name: str, key: str, cause: BaseException | None) -> str:
    import hydra
    from omegaconf import DictConfig

    parent = getattr(cause, "parent_node", None)
    if not isinstance(parent, DictConfig):
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            parent = hydra.compose(name)
    prefix, dot, wrong = str(getattr(cause, "full_key", None) or key).rpartition(".")
    known = [f"{prefix}{dot}{child}" for child in map(str, parent) if not child.startswith("_")]
    return f"Unknown key {key}. {did_you_mean(prefix + dot + wrong, known)} (+{key}=... adds a new key.)"
