"""Names the ranks that hold up the others, and ends the run if they do so for `hardware.timeout` seconds."""

import json
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch.distributed as dist

from mdlm.core import console
from mdlm.errors import UserError
from mdlm.parallel import worker

_LONGEST_INTERVAL = 2.0  # seconds between heartbeats
_WARN_AFTER = 30.0  # seconds


class Report(NamedTuple):
    heartbeat: int = 0
    step: int = 0  # the latest that the rank has begun
    state: str = "between steps"  # or, in a step, computing or communicating


class Watchdog:
    """Each rank posts reports to the store. It is late if they stop, or if the others are further along."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: float, store_on_rank_0: bool
    ) -> None:
        self.store, self.rank, self.timeout, self.store_on_rank_0 = store, rank, timeout, store_on_rank_0
        self.interval = min(_LONGEST_INTERVAL, timeout / 10)
        self.step = 0
        self.stepping_thread: int | None = None
        self.posted = [Report()] * size
        self.stopped = threading.Event()

    @contextmanager
    def running(self) -> Iterator["Watchdog"]:
        # Two threads, since a call to the store blocks if the rank that serves it is the late one.
        for work in (self._exchange, self._judge):
            threading.Thread(target=work, name="watchdog", daemon=True).start()
        try:
            yield self
        finally:
            self.stopped.set()

    @contextmanager
    def stepping(self, step: int) -> Iterator[None]:
        self.step = step
        self.stepping_thread = threading.get_ident()
        yield
        self.stepping_thread = None

    def _exchange(self) -> None:
        keys = [str(rank) for rank in range(len(self.posted))]
        heartbeat = 0
        with suppress(RuntimeError):  # the store has gone with its launcher
            for key in keys:
                self.store.compare_set(key, "", json.dumps(Report()))
            while not self.stopped.wait(self.interval):
                heartbeat += 1
                self.store.set(str(self.rank), json.dumps(Report(heartbeat, self.step, self._state())))
                self.posted = [Report(*json.loads(value)) for value in self.store.multi_get(keys)]
        self.stopped.set()

    def _state(self) -> str:
        if not (frame := sys._current_frames().get(self.stepping_thread or 0)):
            return Report().state
        # The backward pass has collectives too, and shows no frames of its own.
        is_waiting = re.search(r"torch.(distributed|autograd)", frame.f_code.co_filename)
        return "communicating" if is_waiting else "computing"

    def _judge(self) -> None:
        """Time is counted in intervals of this thread, so a job that is suspended as a whole blames nobody."""
        before = self.posted
        silent, behind = [0.0] * len(before), [0.0] * len(before)
        has_warned = False
        while not self.stopped.wait(self.interval):
            now = self.posted
            furthest = max(report.step for report in now)
            is_awaited = any(report.state == "communicating" for report in now)
            for rank, (old, new) in enumerate(zip(before, now, strict=True)):
                is_behind = new.step < furthest or (is_awaited and new.state == "computing")
                silent[rank] = silent[rank] + self.interval if new.heartbeat == old.heartbeat else 0.0
                behind[rank] = behind[rank] + self.interval if is_behind and new.step == old.step else 0.0
            before = now
            waits = list(map(max, silent, behind))
            if silent[self.rank] > 2 * self.interval:  # the store does not answer
                waits = [silent[self.rank] if self.store_on_rank_0 else 0.0] + [0.0] * (len(now) - 1)
            late = [rank for rank, wait in enumerate(waits) if wait >= min(_WARN_AFTER, self.timeout / 2)]
            is_speaker = self.rank == min({*range(len(now))} - {*late}, default=0)
            if late and max(waits) >= self.timeout + (0 if is_speaker else 3 * self.interval):
                worker.abort(
                    UserError(self._describe(late, max(waits)) + " The run has been ended."), is_speaker
                )
            if late and is_speaker and not has_warned:
                console.err.print(f"warning: {self._describe(late, max(waits))}", style="yellow")
            has_warned = bool(late)

    def _describe(self, late: list[int], seconds: float) -> str:
        names = ", ".join(f"rank {rank}" for rank in late)
        return (
            f"Waiting for {names}, late by {seconds:.0f} s at step {self.step}: stopped, hung or cut off. "
            f"hardware.timeout={self.timeout:g} is the most seconds to wait."
        )
