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
from mdlm.sampling.pictures import save_animation

GIVEN, MASKED, NEW, SETTLED = range(4)
Frame = list[tuple[str, int]]  # runs of text, each in one of those states

_MASK = "░"
_STYLES = {GIVEN: "bold cyan", MASKED: "dim", NEW: "bold yellow", SETTLED: ""}
_COLOURS = {GIVEN: (110, 200, 240), MASKED: (58, 64, 80), NEW: (255, 205, 70), SETTLED: (225, 228, 235)}
_BACKGROUND = (22, 25, 32)
_FRAME_SECONDS = 1 / 20
_COLUMNS = 72
_MAX_LINES = 40
_MAX_FRAMES = 128
_FONT_SIZE = 16  # also the margin
_LINE_HEIGHT = 22


def printable(text: str) -> str:
    """Spell out control characters, so that a prompt or a sample cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


class FrameRecorder:
    def __init__(self, canvas: Canvas, decode: Callable[[np.ndarray], str]) -> None:
        self.canvas = canvas
        self.decode = decode
        self.was_masked = canvas.masked.copy()

    def frame(self) -> Frame:
        """Return the canvas's text, in which the tokens revealed since the last frame are NEW."""
        canvas = self.canvas
        is_new = np.append(self.was_masked, np.ones(len(canvas), bool))[: len(canvas)]  # it may have grown
        states = np.select([canvas.given, canvas.masked, is_new], [GIVEN, MASKED, NEW], SETTLED)
        self.was_masked = canvas.masked.copy()
        frame = []
        for start, end in itertools.pairwise([*np.flatnonzero(np.diff(states, prepend=-1)), len(canvas)]):
            text = _MASK * (end - start) if states[start] == MASKED else self.decode(canvas.tokens[start:end])
            frame.append((printable(text), states[start]))
        return frame


@contextmanager
def live_view(recorder: FrameRecorder, caption: str) -> Iterator[Callable[[], None]]:
    """Yield the function to call after each step. The view is erased at the end."""
    shown_at = 0.0

    def show() -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at < _FRAME_SECONDS:
            return
        text = Text.assemble(*((piece, _STYLES[state]) for piece, state in recorder.frame()))
        lines = list(text.wrap(console.out, console.out.width))
        height = max(1, console.out.height - 2)  # a taller text scrolls along with its first mask
        focus = next((number for number, line in enumerate(lines) if _MASK in line.plain), len(lines))
        top = max(0, min(focus - height // 2, len(lines) - height))
        status = Text(f"{caption}pass {recorder.canvas.passes}", "dim")
        live.update(Text("\n").join([*lines[top : top + height], status]), refresh=True)
        shown_at = time.monotonic()

    with Live(console=console.out, auto_refresh=False, transient=True) as live:
        yield show


class GifWriter:
    def __init__(self, recorder: FrameRecorder) -> None:
        self.recorder = recorder
        self.frames = [recorder.frame()]
        self.stride = 1  # forward passes between frames

    def record(self) -> None:
        """Take a frame if one is due. Frames thin out evenly as they grow in number."""
        if self.recorder.canvas.passes >= len(self.frames) * self.stride:
            self.frames.append(self.recorder.frame())
        if len(self.frames) > _MAX_FRAMES:
            self.frames = self.frames[::2]
            self.stride *= 2

    def save(self, path: Path) -> None:
        import matplotlib  # slow to import, and needed only for its font

        font = ImageFont.truetype(
            Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSansMono.ttf"), _FONT_SIZE
        )
        advance = round(font.getlength("m"))
        # Two more frames: the last tokens while they are new, and then at rest.
        pages = [_lines(frame) for frame in [*self.frames, self.recorder.frame(), self.recorder.frame()]]
        size = (_COLUMNS * advance + 2 * _FONT_SIZE, max(map(len, pages)) * _LINE_HEIGHT + 2 * _FONT_SIZE)
        palette = Image.new("P", (1, 1))  # eight shades of each colour give smooth letters in a small file
        palette.putpalette(np.linspace(_BACKGROUND, list(_COLOURS.values()), 8).astype(np.uint8).tobytes())
        images = []
        for page in pages:
            image = Image.new("RGB", size, _BACKGROUND)
            pen = ImageDraw.Draw(image)
            for number, line in enumerate(page):
                y = _FONT_SIZE + number * _LINE_HEIGHT
                for column, (character, state) in enumerate(line):
                    x = _FONT_SIZE + column * advance
                    if state == MASKED:
                        pen.rectangle((x, y + 3, x + advance - 3, y + _FONT_SIZE), _COLOURS[MASKED])
                    else:
                        pen.text((x, y), character, _COLOURS[state], font)
            images.append(image.quantize(palette=palette, dither=Image.Dither.NONE))
        save_animation(path, images)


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
