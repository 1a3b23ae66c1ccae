"""The harness's command line, with one message for each mistake that it would report late or as a traceback."""

import argparse
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mdlm.core import console, outputs
from mdlm.core.hub_client import on_disk
from mdlm.errors import UserError


def check_flags(arguments: list[str]) -> list[str]:
    """Return the arguments, with `--model mdlm` if they only imply it. This imports no torch."""
    parser = argparse.ArgumentParser(add_help=False)
    for flags in (["--model", "-M"], ["--output_path", "-o"], ["--config", "-C"], ["--tasks", "-t"]):
        parser.add_argument(*flags)
    parser.add_argument("--model_args", "-a", nargs="+", default=[])
    typed = parser.parse_known_args(arguments)[0]
    if not typed.model and not typed.config and typed.model_args:
        return check_flags([*arguments, "--model", "mdlm"])
    if typed.output_path:  # the harness only warns, and after all the work
        path = Path(typed.output_path)
        outputs.writable_folder(path.parent if path.suffix == ".json" else path, "--output_path")
    if typed.model == "mdlm":
        if named := re.search(r"(?:^|,)checkpoint=([^,\"']*)(?:,|$)", ",".join(typed.model_args)):
            on_disk(named[1])
        if not typed.tasks and not typed.config:
            raise UserError("--tasks is required, as in --tasks piqa. `lm_eval ls tasks` lists them.")
    return arguments


@contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        console.error(str(error))
        sys.exit(1)


def evaluate() -> None:
    from lm_eval.__main__ import cli_evaluate

    try:
        cli_evaluate()
    except ConnectionError as error:
        raise UserError(f"A task's data cannot be fetched: {error}. Check the connection.") from None
    except ValueError as error:
        raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename).stem
        if raised_in != "evaluate_config":  # the harness's module that checks the flags
            raise
        cause = str(error).rstrip(".")
        raise UserError(f"{cause}. See `lm_eval run --help` and `lm_eval ls tasks`.") from None
