"""Writes images as a grid, a PNG, a GIF or terminal text, and reads the file to inpaint."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from mdlm.core.pixels import ImageFormat
from mdlm.errors import UserError

_GAP_SHADE = 96
_MASK_INDEX = 1  # in a GIF's palette, the mask takes the place of the shade next to black
_MASK_COLOUR = (52, 84, 140)
_MAX_FRAMES = 64
_RAMP = np.array(list(" .:-=+*#%@"))
_FORMATS = ["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP"]


def tiled(images: np.ndarray, columns: int) -> np.ndarray:
    """Join (n, height, width) images into one picture, with a line between them and none around them."""
    count, height, width = images.shape
    cells = np.pad(images, ((0, -count % columns), (0, 1), (0, 1)), constant_values=_GAP_SHADE)
    lines = cells.reshape(-1, columns, height + 1, width + 1).swapaxes(1, 2)
    return lines.reshape(-1, columns * (width + 1))[:-1, :-1]


def save_png(path: Path, images: np.ndarray, columns: int, zoom: int, record: Mapping[str, Any]) -> None:
    """Save a grid of images, with `record` as JSON under the text key mdlm."""
    text = PngImagePlugin.PngInfo()
    text.add_text("mdlm", json.dumps(record))
    _zoomed(tiled(images, columns), zoom).save(path, "PNG", pnginfo=text)


def save_gif(path: Path, images: np.ndarray, revealed_at: np.ndarray, columns: int, zoom: int) -> None:
    palette = np.arange(256, dtype=np.uint8).repeat(3).reshape(256, 3)
    palette[_MASK_INDEX] = _MASK_COLOUR
    shades = np.where(images == _MASK_INDEX, 0, images)
    frames = []
    for passes in frame_passes(revealed_at.max()):
        frames.append(_zoomed(tiled(np.where(revealed_at > passes, _MASK_INDEX, shades), columns), zoom))
        frames[-1].putpalette(palette.tobytes())
    save_animation(path, frames)


def frame_passes(last: int) -> np.ndarray:
    """Return the evenly spaced forward passes, from 0 to `last`, that a GIF shows."""
    return np.linspace(0, last, 1 + min(last, _MAX_FRAMES))


def save_animation(path: Path, frames: Sequence[Image.Image]) -> None:
    milliseconds = [600, *[80] * (len(frames) - 2), 3000]
    frames[0].save(path, "GIF", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)


def as_text(images: np.ndarray, line_width: int) -> str:
    """Sketch (n, height, width) pixels, which may be masked. A character shows two, one above the other."""
    shades = np.ma.filled(images, 0).astype(int)
    shades = np.pad(shades, ((0, 0), (0, shades.shape[1] % 2), (0, 0)), mode="edge")
    characters = _RAMP[(shades[:, ::2] + shades[:, 1::2]) * len(_RAMP) // 512]
    characters[np.ma.getmaskarray(images)[:, ::2]] = "░"
    beside = max(1, (line_width + 1) // (images.shape[2] + 1))
    strips = []
    for start in range(0, len(images), beside):
        lines = characters[start : start + beside].swapaxes(0, 1)
        strips.append("\n".join("│".join(map("".join, line)).rstrip() for line in lines))
    return "\n\n".join(strips)


def read_given(name: str, format: ImageFormat, erase: Sequence[int] | None) -> np.ma.MaskedArray:
    """Return the file in grey at the model's size, masked where it is transparent or in the box `erase`."""
    height = format.height
    width = format.width
    try:
        with Image.open(Path(name).expanduser(), formats=_FORMATS) as file:
            if file.width * file.height > 4096 * 4096:
                raise Image.DecompressionBombError("it is larger than 4,096 × 4,096")
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16 bits, which `convert` would clip
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            grey, alpha = image.convert("RGBA").convert("LA").split()
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"image={name} cannot be read: {cause}. Name a PNG or JPEG file.") from None
    if grey.height * width != grey.width * height:
        raise UserError(
            f"image={name} is {grey.height} × {grey.width}, and the model draws {height} × {width}. "
            "Crop it to those proportions."
        )
    erased = np.asarray(alpha.resize((width, height), Image.Resampling.BOX)) < 128
    if erase:
        top, left, bottom, right = erase
        if not (top < bottom <= height and left < right <= width):
            raise UserError(
                f"erase={list(erase)} is not a box within {height} × {width} pixels. Write [top,left,bottom,right], "
                f"such as 'erase=[{height // 2},0,{height},{width}]' for the lower half."
            )
        erased[top:bottom, left:right] = True
    if not erased.any():
        raise UserError(f"image={name} leaves nothing to draw. Add erase=, or make a part of it transparent.")
    return np.ma.array(np.asarray(grey.resize((width, height), Image.Resampling.BOX)), mask=erased)


def _zoomed(picture: np.ndarray, zoom: int) -> Image.Image:
    return Image.fromarray(picture.astype(np.uint8).repeat(zoom, axis=0).repeat(zoom, axis=1))
