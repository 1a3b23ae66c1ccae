"""What a sweep says as each arm ends, and at its own end."""

import logging
import shlex
import time
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from mdlm import console
from mdlm.checkpoint.files import write_whole
from mdlm.sweeps.arm import Ending

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Line:
    name: str
    ending: Ending
    skipped: bool = False  # an earlier command ended it

    @property
    def is_bad(self) -> bool:
        return self.ending.status in ("diverged", "failed", "crashed")

    def post(self, mailbox: Path) -> None:
        status, nelbo = self.ending.status, self.ending.nelbo
        if self.is_bad and not self.skipped:
            console.error(f"{self.name}: {self.ending.reason}")
        else:
            bound = "" if nelbo is None else f", val/nelbo {nelbo:.4f}"
            log.info(f"=== {self.name}: {status}{' earlier' if self.skipped else ''}{bound}")
        if mailbox.exists():  # a queued job may outlive the command
            file = mailbox / f"{time.time_ns()}-{uuid.uuid4().hex}.json"
            write_whole(file, TypeAdapter(Line).dump_json(self))


def read(mailbox: Path) -> list[Line]:
    return [TypeAdapter(Line).validate_json(file.read_bytes()) for file in sorted(mailbox.glob("*.json"))]


def show(lines: list[Line], folder: Path, interrupted: bool) -> None:
    counts = Counter(line.ending.status + " earlier" * line.skipped for line in lines)
    log.info(f"\nArms: {', '.join(f'{count} {status}' for status, count in counts.items())}")
    for line in lines:
        if line.is_bad:
            log.info(f"  {line.ending.status:9}{line.name}: {gist(line.ending)}")
    if bounds := [(line.ending.nelbo, line.name) for line in lines if line.ending.nelbo is not None]:
        log.info("Lowest val/nelbo: {:.4f}, of {}".format(*min(bounds)))
        log.info(f"Compare them with: mdlm report {shlex.quote(f'sweep={folder}')}")
    if interrupted or any(line.ending.status in ("stopped", "failed", "crashed") for line in lines):
        log.info(f"To continue, run the same command with {shlex.quote(f'run_dir={folder}')}")


def gist(ending: Ending) -> str:
    """A traceback's last line, or a message's first sentence."""
    lines = (ending.reason or "").splitlines() or [""]
    return lines[-1 if ending.status == "crashed" else 0].split(". ")[0]
