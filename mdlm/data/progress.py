"""Progress through a number of bytes: a bar in a terminal, and now and then a line elsewhere."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from mdlm.core import console

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives the function that adds bytes."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn()
    bar = Progress(
        *columns,
        TransferSpeedColumn(),
        TimeRemainingColumn(),
        console=console.out,
        transient=True,
        disable=not (console.out.is_terminal and log.isEnabledFor(logging.INFO)),
    )
    task = bar.add_task(label, total=total)
    last_line = time.monotonic()

    def advance(size: int) -> None:
        nonlocal last_line
        bar.advance(task, size)
        if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info(f"{label}: {bar.tasks[0].percentage:.0f}% of {total / 1e9:,.2f} GB")

    if bar.disable:
        yield advance
    else:
        with bar:
            yield advance
