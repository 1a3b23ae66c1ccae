"""What every command shares: `--help`, Hydra's overrides, literal text, and one-line errors."""

import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from mdlm import console
from mdlm.config import early, multirun
from mdlm.config.files import CONF, initialised
from mdlm.config.mistakes import check_flags, explained
from mdlm.errors import RankFailed, UserError

_OVERRIDE = re.compile(r"~|[^-].*=")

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
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # as `python -m` does, so that `mdlm train` finds a user's classes
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises instead of printing

    failures: list[Exception] = []

    @contextmanager
    def reported() -> Iterator[None]:
        try:
            with explained(name):
                yield
        except (UserError, RankFailed) as error:
            console.error(str(error))
            failures.append(error)

    plan = None

    def task(composed: Any) -> Any:
        # Reported here, since Hydra would add a line of its own; but a sweep's job may be in another process.
        with explained(name) if plan else reported():
            config = _plain(composed)
            if not plan:
                _check_early(name, config, overrides)
            return main(config)

    task.__module__ = "__main__"  # makes Hydra read `config_path` as a folder
    typed = sys.argv
    overrides = [word for word in _quoted(arguments, literal) if _OVERRIDE.match(word)]
    flags = [word for word in arguments if not _OVERRIDE.match(word)]
    try:
        with reported(), ExitStack() as stack:
            check_flags(name, flags)
            if sweeping and (plan := multirun.read(CONF, name, flags, overrides)):
                _check_early(name, plan.first, overrides)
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

    with explained(name), initialised():
        return _plain(hydra.compose(name, _quoted(list(overrides), literal)))


def choices(name: str, overrides: Collection[str] = ()) -> dict[str, str]:
    """The option that each group would take."""
    import hydra

    with explained(name), initialised():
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


def _check_early(name: str, config: Config, overrides: list[str]) -> None:
    # Under torchrun or srun every rank would print the error, since they have not met yet.
    if (os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS", "1")) == "1":
        added = {found[1] for word in overrides if (found := re.match(r"\+(\w+)", word))}
        own = {key for key in added if (CONF / key).is_dir()}
        early.check(name, config, sorted(added & config.keys() - own))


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
