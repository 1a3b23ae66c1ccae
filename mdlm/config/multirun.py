"""What a multirun is about to do, read from its command line before Hydra launches the first job."""

import argparse
import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mdlm.config import environment
from mdlm.errors import UserError


@dataclass(frozen=True)
class Multirun:
    folder: Path
    is_fresh: bool  # the clock named the folder
    swept: list[str]  # the keys and groups that take several values
    per_job: set[str]  # those, and the keys that are typed with ${...}
    launcher: str  # a class name
    sweeper: str  # a class name
    n_jobs: int  # joblib's
    batch: int  # the most jobs that are launched together
    device: str
    nodes: int
    first: dict[str, Any]  # the config of the first job, with each ${...} in place
    recipe: str | None  # None if it is swept

    def resolve_first(self) -> dict[str, Any] | None:
        """Return the first job's config, or None if it refers to something that only a running job has."""
        try:
            return environment.resolve(OmegaConf.create(self.first))
        except OmegaConfBaseException:
            return None


def is_multirun(arguments: Collection[str]) -> bool:
    return any(
        re.fullmatch(r"-m|--multirun|hydra\.mode=MULTIRUN|\+?grid=(?!null$).+", word) for word in arguments
    )


def parse_flags(flags: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return Hydra's flags that choose a config, and the other words."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd", type=Path)
    parser.add_argument("--config-path", "-cp", default="")
    parser.add_argument("--config-name", "-cn")
    return parser.parse_known_args(flags)


@contextmanager
def loading(conf: Path, name: str, flags: list[str]) -> Iterator[tuple[Any, str]]:
    """Yield Hydra's loader as these flags set it up, and the name of the primary config."""
    given, _ = parse_flags(flags)
    if given.config_dir and not given.config_dir.is_dir():
        raise UserError(
            f"--config-dir {given.config_dir} is not a folder. Name the one that holds your groups."
        )
    with hydra.initialize_config_dir(str(conf / given.config_path), version_base="1.3"):
        loader: Any = GlobalHydra.instance().config_loader()
        if given.config_dir:
            place = f"file://{given.config_dir.absolute()}"
            loader.get_search_path().prepend("command-line", place, SearchPathQuery(provider="schema"))
            loader.repository.initialize_sources(loader.get_search_path())
        yield loader, given.config_name or name


def read(conf: Path, name: str, flags: list[str], overrides: list[str]) -> Multirun | None:
    """Return the multirun, or None for a single run and for flags that only ask Hydra to print something."""
    _, other_flags = parse_flags(flags)
    if other_flags or not is_multirun(flags + overrides):
        return None
    with loading(conf, name, flags) as (loader, config_name):
        config = loader.load_configuration(config_name, overrides, RunMode.MULTIRUN)
        grid = [f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()]
        every = OverridesParser.create(loader).parse_overrides(grid + overrides)
        parsed = {each.key_or_group: each for each in every}  # the command line beats a grid
        swept = {key: each for key, each in parsed.items() if each.is_sweep_override()}
        values = {
            key: list(each.sweep_string_iterator()) for key, each in swept.items() if each.is_discrete_sweep()
        }
        words = [str(each.input_line) for each in every if not each.is_sweep_override()]
        words += [f"{swept[key].get_key_element()}={listed[0]}" for key, listed in values.items() if listed]
        first: Any = OmegaConf.to_container(loader.load_configuration(config_name, words, RunMode.RUN))
    recipe = first.pop("hydra")["runtime"]["choices"].get("recipe")

    per_job = set(swept) | {key for key, each in parsed.items() if "${" in str(each.input_line)}
    if OmegaConf.is_interpolation(config, "run_dir"):
        per_job.add("run_dir")
    named_folder = _named_folder(config, per_job)
    return Multirun(
        folder=Path(str(named_folder or config.hydra.sweep.dir)).expanduser(),
        is_fresh=named_folder is None,
        swept=list(swept),
        per_job=per_job,
        launcher=config.hydra.launcher._target_,
        sweeper=config.hydra.sweeper._target_,
        n_jobs=config.hydra.launcher.get("n_jobs", 1),
        batch=config.hydra.sweeper.get("n_jobs") or math.prod(map(len, values.values())),
        device=OmegaConf.select(config, "hardware.device", default="auto"),
        nodes=OmegaConf.select(config, "hardware.nodes", default=1),
        first=first,
        recipe=None if "recipe" in swept else recipe,
    )


def _named_folder(config: Any, per_job: set[str]) -> str | None:
    unresolved: Any = OmegaConf.to_container(config.hydra.sweep)
    if not unresolved["dir"].startswith("multirun/${now:"):  # Hydra's default
        return config.hydra.sweep.dir
    if "run_dir" not in per_job and config.run_dir is not None:
        return str(config.run_dir)
    grid = config.hydra.runtime.choices.get("grid")
    return f"multirun/{grid}" if grid else None
