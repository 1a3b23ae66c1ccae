"""What the translated commands share: parsing, one-line errors, and handing over to `mdlm`."""

import argparse
import math
import os
import re
import runpy
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

from mdlm.config.environment import overrides_for_storage
from mdlm.core import console
from mdlm.errors import UserError, did_you_mean
from mdlm.sweeps.settings import text

Keys = dict[str, Any]


@dataclass
class Command:
    name: str
    keys: Keys
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={text(value)}" for key, value in self.keys.items()]

    def run(self) -> None:
        words = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        words += ["mdlm", self.name, *map(shlex.quote, overrides_for_storage(self.overrides))]
        if _is_first_rank():
            console.err.print(f"This runs: {' '.join(words)}")
        module = f"mdlm.{self.name}"
        if self.environment:  # the Hub's client has read the old one already
            sys.stdout.flush()
            line = [sys.executable, "-m", module, *self.overrides]
            os.execve(sys.executable, line, os.environ | self.environment)
        sys.argv[1:] = self.overrides
        runpy.run_module(module, run_name="__main__", alter_sys=True)


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str | None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(name, f"{name} [flags]", description, formatter_class=formatter)

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            hint = did_you_mean(unknown[1], self._option_string_actions)
            raise UserError(f"{unknown[1]} is not a flag. {hint}")
        raise UserError(f"{message}. See {self.prog} --help.")

    def flags_and_keys(self, arguments: list[str] | None) -> tuple[argparse.Namespace, Keys]:
        self.add_argument("keys", nargs="*", metavar="key=value", help="mdlm's keys, which win")
        flags = self.parse_intermixed_args(arguments)
        if stray := [word for word in flags.keys if "=" not in word[1:]]:
            self.error(
                f"{stray[0]} is neither a flag nor key=value. A switch takes no value, and text with spaces "
                "goes in quotes"
            )
        return flags, dict(word.split("=", 1) for word in flags.keys)


@contextmanager
def reported() -> Iterator[None]:
    console.start_logging(quiet=not _is_first_rank())
    try:
        yield
    except UserError as error:
        console.error(str(error))
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def at_least(least: float, kind: type = int) -> Callable[[str], Any]:
    def number(typed: str) -> Any:
        if not least <= (value := kind(typed)) < math.inf:
            raise argparse.ArgumentTypeError(f"{typed} is not allowed: it must be {least} or more")
        return value

    number.__name__ = kind.__name__  # for argparse's "invalid int value"
    return number


def rounded(value: float) -> float:
    """A result of arithmetic, without the last digits' noise."""
    return float(f"{value:.12g}")


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"
