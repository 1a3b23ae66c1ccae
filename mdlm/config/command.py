"""What every command shares: `--help`, Hydra's overrides, literal text, and one-line errors."""

import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import OmegaConf

from mdlm.config import environment, multirun
from mdlm.config.files import CONF, initialised
from mdlm.config.mistakes import check_flags, explained
from mdlm.config.overrides import names_recipe, stored_config_of, with_recipe, with_stored_keys
from mdlm.config.settings import check_settings
from mdlm.core import console
from mdlm.errors import RankFailed, UserError

_WITH_RECIPES = ("train", "bench", "jobs")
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
    command_line = sys.argv
    arguments = command_line[1:]
    if "--help" in arguments or "-h" in arguments:
        print((usage or "").strip())
        return
    # By default OpenMP's idle threads spin for milliseconds, on a busy machine in place of the one that they wait for.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # read when torch is imported
    console.start_logging()
    _find_users_classes()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises instead of printing
    overrides = [word for word in _quoted(arguments, literal) if _OVERRIDE.match(word)]
    flags = [word for word in arguments if not _OVERRIDE.match(word)]
    stored: Config = {}
    sweep = None

    def task(composed: Any) -> Any:
        """Hydra calls this with the composed config: once, or for each job of a sweep."""
        # A single run's error ends the process here, since Hydra would add a line of its own.
        with explained(name) if sweep else _exit_on_error(name):
            config = _plain(composed, name)
            if not sweep and not stored:  # the composed options are not those that a stored run has
                _check_settings(name, config, overrides)
            return main(config)

    task.__module__ = "__main__"  # makes Hydra read `config_path` as a folder
    try:
        with _exit_on_error(name), ExitStack() as stack:
            check_flags(name, flags)
            if name == "train" and not multirun.is_multirun(arguments):
                stored = stored_config_of(arguments)
                overrides = with_stored_keys(overrides, stored)
            if name in _WITH_RECIPES and not names_recipe(overrides):
                overrides = _with_recipe(name, flags, overrides)
            if sweeping and (sweep := multirun.read(CONF, name, flags, overrides)):
                _check_settings(name, sweep.first, overrides)
                main, settings = stack.enter_context(sweeping(sweep))
                overrides += [
                    "hydra.mode=MULTIRUN",
                    *(_literal(key, value) for key, value in settings.items()),
                ]
            sys.argv = [command_line[0], *flags, *overrides]  # Hydra wants its flags on one side
            hydra.main(str(CONF), name, version_base="1.3")(task)()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        sys.argv = command_line


def compose(
    name: str,
    overrides: Collection[str] = (),
    literal: Collection[str] = (),
    config_dir: str | Path | None = None,
) -> Config:
    """Return the config that the command `name` would get from these overrides."""
    _find_users_classes()
    words = _quoted(list(overrides), literal)
    stored = stored_config_of(list(overrides)) if name == "train" else {}
    words = with_stored_keys(words, stored)
    if config_dir is not None:
        if not Path(config_dir).is_dir():
            raise UserError(f"config_dir={config_dir} is not a folder. Name the one that holds your groups.")
        words.append(f"hydra.searchpath=[{_quote(f'file://{Path(config_dir).absolute()}')}]")
    with explained(name), initialised():
        if name in _WITH_RECIPES and not names_recipe(words):
            words = with_recipe(words, *_unresolved(hydra.compose(name, words, return_hydra_config=True)))
        config = _plain(hydra.compose(name, words), name)
    if not stored:
        _check_settings(name, config, words)
    return config


def choices(name: str, overrides: Collection[str] = ()) -> dict[str, str]:
    """Return the option that each group would take."""

    with explained(name), initialised():
        return _choices(hydra.compose(name, list(overrides), return_hydra_config=True).hydra)


def job() -> Job:
    """Return the job that is running. Its overrides have each `${...}` still in place."""

    running = HydraConfig.get()
    overrides = list(map(str, OmegaConf.to_container(running.overrides.task) or []))
    return Job(overrides, _choices(running), Path(running.runtime.output_dir))


def _with_recipe(name: str, flags: list[str], overrides: list[str]) -> list[str]:
    """In a sweep the first job decides, so that all arms have one recipe."""

    if plan := multirun.read(CONF, name, flags, overrides):
        return with_recipe(overrides, plan.first, plan.recipe)
    if multirun.is_multirun(flags + overrides):
        return overrides
    with multirun.loading(CONF, name, flags) as (loader, config_name):
        composed = loader.load_configuration(config_name, overrides, RunMode.RUN)
    return with_recipe(overrides, *_unresolved(composed))


def _unresolved(composed: Any) -> tuple[Config, str | None]:
    """Return a config with each `${...}` in place, and its recipe."""

    config: Any = OmegaConf.to_container(composed)
    return config, config.pop("hydra")["runtime"]["choices"].get("recipe")


@contextmanager
def _exit_on_error(name: str) -> Iterator[None]:
    """Print a user's mistake as one message, without a traceback."""
    try:
        with explained(name):
            yield
    except (UserError, RankFailed) as error:
        console.error(str(error))
        raise SystemExit(1) from None


def _find_users_classes() -> None:
    """Put the current folder on the path, as `python -m` does."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def _check_settings(name: str, config: Config, overrides: list[str]) -> None:
    # Under torchrun or srun every rank would print the error, since they have not met yet.
    is_only_rank = (os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS", "1")) == "1"
    if name in _WITH_RECIPES and is_only_rank:
        check_settings(config, overrides)


def _choices(hydra_config: Any) -> dict[str, str]:
    chosen = hydra_config.runtime.choices.items()
    return {group: option for group, option in chosen if option and not group.startswith("hydra/")}


def _plain(composed: Any, name: str) -> Config:
    config = environment.resolve(composed)
    if name not in _WITH_RECIPES:  # only a run stores its config
        config.pop(environment.FROM_ENV, None)
    return config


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
    return f"{key}={_quote(str(value))}"


def _quote(text: str) -> str:
    """Escape quotes, and the backslashes before a quote or the end, as Hydra's grammar wants."""
    text = re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), environment.escape(text))
    return f"'{text}'"
