"""The terminal. Modules log through `logging.getLogger(__name__)`; commands call `start_logging`."""

import logging
import sys

from rich.console import Console

# Markup is off everywhere, so that brackets in users' text and paths stay text.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            out.print(record.getMessage())
        else:
            # Through `out` in a terminal, where it then lands above a progress bar instead of inside it.
            target = out if out.is_terminal and sys.stderr.isatty() else err
            target.print(f"warning: {record.getMessage()}", style="yellow")


def start_logging(quiet: bool = False) -> None:
    logger = logging.getLogger("mdlm")
    logger.handlers = [_Handler()]
    logger.propagate = False
    logger.setLevel(logging.CRITICAL if quiet else logging.INFO)


def error(message: str) -> None:
    err.print(f"error: {message}", style="red")
