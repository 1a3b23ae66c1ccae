"""Shows a canvas being unmasked, in a terminal."""

import itertools
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from rich.live import Live
from rich.text import Text

from mdlm.core import console
from mdlm.sampling.canvas import Canvas

GIVEN, MASKED, NEW, SETTLED = range(4)
Frame = list[tuple[str, int]]  # runs of text, each in one of those states

_MASK = "░"
_STYLES = {GIVEN: "bold cyan", MASKED: "dim", NEW: "bold yellow", SETTLED: ""}
_FRAME_SECONDS = 1 / 20


def printable(text: str) -> str:
    """Spells out control characters, so that a prompt or a sample cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


@dataclass
class FrameRecorder:
    """Takes pictures of a canvas. Tokens revealed since the last one are new."""

    canvas: Canvas
    decode: Callable[[np.ndarray], str]

    def __post_init__(self) -> None:
        self.was_masked = self.canvas.masked.copy()

    def frame(self) -> Frame:
        canvas = self.canvas
        is_new = np.append(self.was_masked, np.ones(len(canvas), bool))[: len(canvas)]  # it may have grown
        states = np.select([canvas.given, canvas.masked, is_new], [GIVEN, MASKED, NEW], SETTLED)
        self.was_masked = canvas.masked.copy()
        edges = [*np.flatnonzero(np.diff(states, prepend=-1)), len(canvas)]
        return [
            (
                _MASK * (b - a) if states[a] == MASKED else printable(self.decode(canvas.tokens[a:b])),
                states[a],
            )
            for a, b in itertools.pairwise(edges)
        ]


@contextmanager
def live_view(camera: FrameRecorder, caption: str = "") -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step. The view is erased at the end."""
    shown_at = 0.0
    with Live(console=console.out, auto_refresh=False, transient=True) as live:

        def show() -> None:
            nonlocal shown_at
            if time.monotonic() - shown_at < _FRAME_SECONDS:
                return
            text = Text.assemble(*((piece, _STYLES[state]) for piece, state in camera.frame()))
            lines = list(text.wrap(console.out, console.out.width))
            height = max(1, console.out.height - 2)  # a taller text scrolls along with its first mask
            focus = next((number for number, line in enumerate(lines) if _MASK in line.plain), len(lines))
            top = max(0, min(focus - height // 2, len(lines) - height))
            status = Text(f"{caption}pass {camera.canvas.passes}", "dim")
            live.update(Text("\n").join([*lines[top : top + height], status]), refresh=True)
            shown_at = time.monotonic()

        yield show
