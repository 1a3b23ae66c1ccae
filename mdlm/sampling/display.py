"""Shows a text being unmasked, in a terminal or as a GIF."""

import itertools
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from rich.live import Live
from rich.text import Text

from mdlm.core import console
from mdlm.sampling.canvas import Canvas
from mdlm.sampling.pictures import frame_passes, save_animation

GIVEN, MASKED, NEW, SETTLED = range(4)
Frame = list[tuple[str, int]]  # runs of text, each in one of those states
Decode = Callable[[np.ndarray], str]

_MASK = "░"
_STYLES = {GIVEN: "bold cyan", MASKED: "dim", NEW: "bold yellow", SETTLED: ""}
_COLOURS = {GIVEN: (110, 200, 240), MASKED: (58, 64, 80), NEW: (255, 205, 70), SETTLED: (225, 228, 235)}
_BACKGROUND = (22, 25, 32)
_FRAME_SECONDS = 1 / 20
_COLUMNS = 72
_MAX_LINES = 40
_FONT_SIZE = 16  # also the margin
_LINE_HEIGHT = 22


def printable(text: str) -> str:
    """Spell out control characters, so that a prompt or a sample cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


@contextmanager
def live_view(canvas: Canvas, decode: Decode, caption: str) -> Iterator[Callable[[], None]]:
    """Yield the function to call after each forward pass. The view is erased at the end."""
    shown_at = 0.0
    shown_passes = 0

    def show() -> None:
        nonlocal shown_at, shown_passes
        if time.monotonic() - shown_at < _FRAME_SECONDS:
            return
        runs = _frame(canvas, decode, shown_passes, canvas.passes)
        text = Text.assemble(*((run, _STYLES[state]) for run, state in runs))
        lines = list(text.wrap(console.out, console.out.width))
        height = max(1, console.out.height - 2)  # a taller text scrolls along with its first mask
        focus = next((number for number, line in enumerate(lines) if _MASK in line.plain), len(lines))
        top = max(0, min(focus - height // 2, len(lines) - height))
        status = Text(f"{caption}pass {canvas.passes}", "dim")
        live.update(Text("\n").join([*lines[top : top + height], status]), refresh=True)
        shown_at = time.monotonic()
        shown_passes = canvas.passes

    with Live(console=console.out, auto_refresh=False, transient=True) as live:
        yield show


def save_text_gif(path: Path, canvas: Canvas, decode: Decode) -> None:
    """Replay how a filled canvas was unmasked."""
    import matplotlib  # slow to import, and needed only for its font

    font = ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSansMono.ttf", _FONT_SIZE)
    advance = round(font.getlength("m"))
    passes = [0, *frame_passes(canvas.passes), canvas.passes]  # no token is new in the first and last frames
    pages = [_lines(_frame(canvas, decode, since, until)) for since, until in itertools.pairwise(passes)]
    size = (_COLUMNS * advance + 2 * _FONT_SIZE, max(map(len, pages)) * _LINE_HEIGHT + 2 * _FONT_SIZE)
    palette = Image.new("P", (1, 1))  # eight shades of each colour give smooth letters in a small file
    palette.putpalette(np.linspace(_BACKGROUND, list(_COLOURS.values()), 8).astype(np.uint8).tobytes())
    images = []
    for page in pages:
        image = Image.new("RGB", size, _BACKGROUND)
        pen = ImageDraw.Draw(image)
        for number, line in enumerate(page):
            for column, (character, state) in enumerate(line):
                place = (_FONT_SIZE + column * advance, _FONT_SIZE + number * _LINE_HEIGHT)
                pen.text(place, "■" if state == MASKED else character, _COLOURS[state], font)
        images.append(image.quantize(palette=palette, dither=Image.Dither.NONE))
    save_animation(path, images)


def _frame(canvas: Canvas, decode: Decode, since: float, until: float) -> Frame:
    """Return the text after `until` forward passes, in which the tokens revealed after `since` are NEW."""
    masked = canvas.masked | (canvas.revealed_at > until)
    states = np.select([canvas.given, masked, canvas.revealed_at > since], [GIVEN, MASKED, NEW], SETTLED)
    frame = []
    for start, end in itertools.pairwise([*np.flatnonzero(np.diff(states, prepend=-1)), len(canvas)]):
        text = _MASK * (end - start) if masked[start] else decode(canvas.tokens[start:end])
        frame.append((printable(text), states[start]))
    return frame


def _lines(frame: Frame) -> list[Frame]:
    """Wrap a frame into lines of single characters."""
    lines: list[Frame] = [[]]
    for text, state in frame:
        for character in text.replace("\t", " "):
            if character == "\n" or len(lines[-1]) == _COLUMNS:
                lines.append([])
            if character != "\n":
                lines[-1].append((character, state))
    return lines[:_MAX_LINES]
