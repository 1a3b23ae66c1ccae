"""What the translated commands share: parsing, one-line errors, and handing over to `mdlm`."""

import argparse
import math
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

from mdlm import console
from mdlm.errors import UserError
from mdlm.run.folder import without_secrets

Keys = dict[str, Any]


@dataclass
class Command:
    name: str
    keys: Keys
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={_written(value)}" for key, value in self.keys.items()]

    def become(self) -> NoReturn:
        """Print it, and replace this process with it, so that what is printed is all that happens."""
        words = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        words += ["mdlm", self.name, *map(shlex.quote, without_secrets(self.overrides))]
        console.err.quiet = not _is_first_rank()
        console.err.print(f"This runs: {' '.join(words)}")
        sys.stdout.flush()
        line = [sys.executable, "-m", f"mdlm.{self.name}", *self.overrides]
        os.execve(sys.executable, line, os.environ | self.environment)


def parser_for(name: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        name, f"{name} [flags]", description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def parse(parser: argparse.ArgumentParser, arguments: list[str] | None) -> tuple[argparse.Namespace, Keys]:
    """The flags, and any key=value among them."""
    parser.add_argument("keys", nargs="*", metavar="key=value", help="mdlm's keys, which win")
    flags = parser.parse_intermixed_args(arguments)
    if stray := [word for word in flags.keys if "=" not in word[1:]]:
        parser.error(f"{stray[0]} is neither a flag nor key=value")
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
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not allowed: it must be {least} or more")
        return value

    return number


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"
