"""Saves a canvas being unmasked as a GIF."""

from pathlib import Path

from mdlm.sampling.display import GIVEN, MASKED, NEW, SETTLED, Frame, FrameRecorder

_COLUMNS, _MAX_LINES, _MAX_FRAMES = 72, 40, 128
_FONT_SIZE, _LINE_HEIGHT, _MARGIN = 16, 22, 16
_BACKGROUND = (22, 25, 32)
_COLOURS = {GIVEN: (110, 200, 240), MASKED: (58, 64, 80), NEW: (255, 205, 70), SETTLED: (225, 228, 235)}
_SHADES = 8  # of each colour, for smooth letters in a small palette


class GifWriter:
    def __init__(self, camera: FrameRecorder) -> None:
        self.camera, self.frames = camera, [camera.frame()]
        self.every, self.shot_at = 1, 0

    def shoot(self) -> None:
        """Call it after each step. Frames thin out evenly as they grow in number."""
        if self.camera.canvas.passes >= self.shot_at + self.every:
            self.frames.append(self.camera.frame())
            self.shot_at = self.camera.canvas.passes
        if len(self.frames) > _MAX_FRAMES:
            self.frames, self.every = self.frames[::2], 2 * self.every

    def save(self, path: Path) -> None:
        import matplotlib
        from PIL import Image, ImageDraw, ImageFont

        font = ImageFont.truetype(
            Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSansMono.ttf"), _FONT_SIZE
        )
        advance = round(font.getlength("m"))
        # Two more: the last tokens while they are new, and then at rest.
        pages = [_lines(frame) for frame in [*self.frames, self.camera.frame(), self.camera.frame()]]
        size = (_COLUMNS * advance + 2 * _MARGIN, max(map(len, pages)) * _LINE_HEIGHT + 2 * _MARGIN)
        palette = Image.new("P", (1, 1))
        palette.putpalette(
            [
                back + (front - back) * shade // (_SHADES - 1)
                for colour in _COLOURS.values()
                for shade in range(_SHADES)
                for back, front in zip(_BACKGROUND, colour, strict=True)
            ]
        )
        images = []
        for page in pages:
            image = Image.new("RGB", size, _BACKGROUND)
            pen = ImageDraw.Draw(image)
            for row, line in enumerate(page):
                for column, (character, state) in enumerate(line):
                    x, y = _MARGIN + column * advance, _MARGIN + row * _LINE_HEIGHT
                    if state == MASKED:
                        pen.rectangle((x, y + 3, x + advance - 3, y + _FONT_SIZE), _COLOURS[MASKED])
                    else:
                        pen.text((x, y), character, _COLOURS[state], font)
            images.append(image.quantize(palette=palette, dither=Image.Dither.NONE))
        milliseconds = [600, *[80] * (len(images) - 2), 3000]
        images[0].save(path, "GIF", save_all=True, append_images=images[1:], duration=milliseconds, loop=0)


def _lines(frame: Frame) -> list[list[tuple[str, int]]]:
    lines: list[list[tuple[str, int]]] = [[]]
    for text, state in frame:
        for character in text.replace("\t", " "):
            if character == "\n" or len(lines[-1]) == _COLUMNS:
                lines.append([])
            if character != "\n":
                lines[-1].append((character, state))
    return lines[:_MAX_LINES]
