"""The user's own code that a config names, and all that it imports in turn."""

import ast
import functools
import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from mdlm.cloud.wheel import distribution, files_under
from mdlm.errors import UserError


def own_code(targets: Iterable[str], packages: list[str], extras: list[str]) -> dict[str, Path]:
    """Its files, by their path on `sys.path`. An installed package that the job would lack is refused."""
    files: dict[str, Path] = {}
    seen = {"mdlm", "__main__", *sys.stdlib_module_names}
    waiting = [re.split(r"[.:]", target)[0] for target in targets]
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        spec = importlib.util.find_spec(name)
        for place in map(Path, spec.submodule_search_locations or [str(spec.origin)] if spec else []):
            if {"site-packages", "dist-packages"} & set(place.parts):
                _check_installed(name, packages, extras)
                continue
            for file in files_under(place):
                files[file.relative_to(place.parent).as_posix()] = file
                waiting += _imports(file) if file.suffix == ".py" else []
    return files


def _imports(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # then nothing imports it
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _check_installed(module: str, packages: list[str], extras: list[str]) -> None:
    """It is not installed by name unasked: on PyPI that name may be someone else's."""
    ours = [
        line
        for line in distribution().requires or []
        if not (extra := re.search(r"extra == ['\"](\w+)", line)) or extra[1] in extras
    ]
    providers = _providers().get(module, [module])
    if not {*map(_name, providers)} & {*map(_name, ours + packages)}:
        raise UserError(
            f"The config's classes need the package {providers[0]}, which the job would not install. "
            f'Add \'job.packages=["{providers[0]}==VERSION"]\', or "{providers[0]} @ URL" if it is not on PyPI.'
        )


_providers = functools.cache(importlib.metadata.packages_distributions)


def _name(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement.strip())[0]).lower()
