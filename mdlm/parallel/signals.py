"""Requests to stop: SIGTERM, Slurm's warning signal, a closed terminal and Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
received: set[int] = set()  # by this process, under whichever `on_stop_signal` was innermost


def stop_signals() -> list[signal.Signals]:
    """Return the signals to handle. Under nohup a hang-up is ignored, and stays so."""
    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (is_nohup and number == signal.SIGHUP)]


@contextmanager
def on_stop_signal(request_stop: Callable[[], object]) -> Iterator[None]:
    """Call `request_stop` instead of dying. A second Ctrl-C still interrupts."""

    def handle(number: int, frame: FrameType | None) -> None:
        received.add(number)
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        request_stop()

    can_handle = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in stop_signals() if can_handle}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
