"""What a sweep says as each arm ends, and at its own end."""

import logging
import shlex
import time
import uuid
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from mdlm.config.multirun import Multirun
from mdlm.core import console
from mdlm.core.outputs import write_whole
from mdlm.sweeps.arm import Ending

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Line:
    name: str
    ending: Ending
    parent: str | None = None  # of its folder
    skipped: bool = False  # an earlier command ended it

    @property
    def is_bad(self) -> bool:
        return self.ending.status in ("diverged", "failed", "crashed")

    @property
    def outcome(self) -> str:
        if self.ending.status == "finished" and self.ending.nelbo is None:
            return "checked"  # a dry run
        return self.ending.status + " earlier" * self.skipped

    def post(self, mailbox: Path) -> None:
        nelbo = self.ending.nelbo
        if self.is_bad and not self.skipped:
            console.error(f"{self.name}: {self.ending.reason}")
        else:
            bound = "" if nelbo is None else f", val/nelbo {nelbo:.4f}"
            log.info(f"=== {self.name}: {self.outcome}{bound}")
        if mailbox.exists():  # a queued job may outlive the command
            file = mailbox / f"{time.time_ns()}-{uuid.uuid4().hex}.json"
            write_whole(file, TypeAdapter(Line).dump_json(self))


def read(mailbox: Path) -> list[Line]:
    lines: list[Line] = []
    for file in sorted(mailbox.glob("*.json")):
        line = TypeAdapter(Line).validate_json(file.read_bytes())
        # An arm that was requeued has stopped before.
        lines = [each for each in lines if each.name != line.name or each.ending.status != "stopped"]
        lines.append(line)
    return lines


def show(lines: list[Line], plan: Multirun, interrupted: bool) -> None:
    counts = Counter(line.outcome for line in lines)
    log.info(f"\nArms: {', '.join(f'{count} {status}' for status, count in counts.items())}")
    for line in lines:
        if line.is_bad:
            log.info(f"  {line.ending.status:9}{line.name}: {gist(line.ending)}")
    if bounds := [(line.ending.nelbo, line.name) for line in lines if line.ending.nelbo is not None]:
        log.info("Lowest val/nelbo: {:.4f}, of {}".format(*min(bounds)))
    if bounds and len(parents := {line.parent for line in lines if line.parent}) == 1:
        log.info(f"Compare them with: mdlm report {shlex.quote(f'sweep={parents.pop()}')}")
    if interrupted or any(line.ending.status in ("stopped", "failed", "crashed") for line in lines):
        moves = plan.is_fresh and "run_dir" not in plan.per_job
        log.info(
            f"To continue the sweep, run the same command {f'with run_dir={plan.folder}' if moves else 'again.'}"
        )


def gist(ending: Ending) -> str:
    """A traceback's last line, or a message's first sentence."""
    lines = (ending.reason or "").splitlines() or [""]
    return lines[-1 if ending.status == "crashed" else 0].split(". ")[0]
