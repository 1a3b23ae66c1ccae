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

from mdlm.errors import UserError


@dataclass(frozen=True)
class Multirun:
    folder: Path
    is_fresh: bool  # the clock named the folder
    swept: list[str]  # the keys and groups that take several values
    per_job: set[str]  # those, and the keys that are typed with ${...}
    launcher: str  # its class
    n_jobs: int  # joblib's
    batch: int  # the most jobs that are launched together
    device: str
    nodes: int
    sweeper: str  # its class
    first: dict[str, Any]  # the config of its first job, with each ${...} in place
    recipe: str | None  # None if it is swept


def is_multirun(arguments: Collection[str]) -> bool:
    return any(
        re.fullmatch(r"-m|--multirun|hydra\.mode=MULTIRUN|\+?grid=(?!null$).+", word) for word in arguments
    )


@contextmanager
def loading(conf: Path, name: str, flags: list[str]) -> Iterator[tuple[Any, str]]:
    """Yield Hydra's loader as these flags set it up, and the name of the primary config."""

    given, _ = _parse_flags(conf, name, flags)
    if given.config_dir and not Path(given.config_dir).is_dir():
        raise UserError(
            f"--config-dir {given.config_dir} is not a folder. Name the one that holds your groups."
        )
    with hydra.initialize_config_dir(str(conf / given.config_path), version_base="1.3"):
        loader: Any = GlobalHydra.instance().config_loader()
        if given.config_dir:
            place = f"file://{Path(given.config_dir).absolute()}"
            loader.get_search_path().prepend("command-line", place, SearchPathQuery(provider="schema"))
            loader.repository.initialize_sources(loader.get_search_path())
        yield loader, given.config_name


def _parse_flags(conf: Path, name: str, flags: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-path", "-cp", default=conf)
    parser.add_argument("--config-name", "-cn", default=name)
    return parser.parse_known_args(flags)


def read(conf: Path, name: str, flags: list[str], overrides: list[str]) -> Multirun | None:
    """None for a single run, and if the flags ask Hydra only to print something."""

    _, others = _parse_flags(conf, name, flags)
    if others or not is_multirun(flags + overrides):
        return None
    with loading(conf, name, flags) as (loader, config_name):
        config = loader.load_configuration(config_name, overrides, RunMode.MULTIRUN)
        settings = config.hydra
        lines = [f"{key}={value}" for key, value in (settings.sweeper.get("params") or {}).items()]
        every = OverridesParser.create(loader).parse_overrides(lines + overrides)
        parsed = {each.key_or_group: each for each in every}  # the command line beats a grid
        swept = {key: each for key, each in parsed.items() if each.is_sweep_override()}
        listed = {
            key: list(each.sweep_string_iterator()) for key, each in swept.items() if each.is_discrete_sweep()
        }
        words = [str(each.input_line) for each in every if not each.is_sweep_override()]
        words += [f"{swept[key].get_key_element()}={value}" for key in listed for value in listed[key][:1]]
        first: Any = OmegaConf.to_container(loader.load_configuration(config_name, words, RunMode.RUN))
        recipe = first.pop("hydra")["runtime"]["choices"].get("recipe")

    per_job = set(swept) | {key for key, each in parsed.items() if "${" in str(each.input_line)}
    if OmegaConf.is_interpolation(config, "run_dir"):
        per_job.add("run_dir")

    unresolved: Any = OmegaConf.to_container(settings.sweep)
    folder, is_fresh = settings.sweep.dir, unresolved["dir"].startswith("multirun/${now:")  # Hydra's default
    if is_fresh and "run_dir" not in per_job and config.run_dir is not None:
        folder, is_fresh = config.run_dir, False
    if is_fresh and (grid := settings.runtime.choices.get("grid")):
        folder, is_fresh = f"multirun/{grid}", False
    return Multirun(
        Path(str(folder)).expanduser(),
        is_fresh,
        list(swept),
        per_job,
        launcher=settings.launcher._target_,
        n_jobs=settings.launcher.get("n_jobs", 1),
        batch=settings.sweeper.get("n_jobs") or math.prod(map(len, listed.values())),
        device=OmegaConf.select(config, "hardware.device", default="auto"),
        nodes=OmegaConf.select(config, "hardware.nodes", default=1),
        sweeper=settings.sweeper._target_,
        first=first,
        recipe=None if "recipe" in swept else recipe,
    )
