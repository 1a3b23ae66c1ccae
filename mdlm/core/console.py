"""The terminal. Modules log through `logging.getLogger(__name__)`; commands call `start_logging`."""

import errno
import logging
import os
import sys

from rich.console import Console

from mdlm.core.secrets import scrub


class _Console(Console):
    """Falls silent when its terminal or pipe has closed, so that a run can still save after a hang-up."""

    def _check_buffer(self) -> None:
        try:
            super()._check_buffer()
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            self.on_broken_pipe()

    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


# Markup is off everywhere, so that brackets in users' text and paths stay text.
out = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            out.print(record.getMessage())
        else:
            # Through `out` in a terminal, where it then lands above a progress bar instead of inside it.
            target = out if out.is_terminal and sys.stderr.isatty() else err
            target.print(f"warning: {scrub(record.getMessage())}", style="yellow")


def start_logging(quiet: bool = False) -> None:
    logger = logging.getLogger("mdlm")
    logger.handlers = [_Handler()]
    logger.propagate = False
    logger.setLevel(logging.CRITICAL if quiet else logging.INFO)


def error(message: str) -> None:
    err.print(f"error: {scrub(message)}", style="red")
