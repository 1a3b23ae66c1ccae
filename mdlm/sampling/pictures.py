"""Images as people see them: in a grid, a PNG, a GIF or a terminal, and from a file to paint in."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from mdlm.errors import UserError

_GAP_SHADE = 96
_MASK_INDEX, _MASK_COLOUR = 1, (52, 84, 140)  # in a GIF, it takes the place of the shade next to black
_MAX_FRAMES = 64
_RAMP, _MASK = " .:-=+*#%@", "░"
_MOST_PIXELS = 4096 * 4096  # of a file to paint in


def tiled(images: np.ndarray, columns: int) -> np.ndarray:
    """(n, height, width) to one picture, with a line between the images and none around them."""
    count, height, width = images.shape
    cells = np.pad(images, ((0, -count % columns), (0, 1), (0, 1)), constant_values=_GAP_SHADE)
    lines = cells.reshape(-1, columns, height + 1, width + 1).swapaxes(1, 2)
    return lines.reshape(-1, columns * (width + 1))[:-1, :-1]


def save_png(path: Path, picture: np.ndarray, zoom: int, record: Mapping[str, Any]) -> None:
    """`record` goes into the file as JSON, under the key mdlm."""
    text = PngImagePlugin.PngInfo()
    text.add_text("mdlm", json.dumps(record))
    _zoomed(picture, zoom).save(path, "PNG", pnginfo=text)


def save_gif(path: Path, images: np.ndarray, revealed_at: np.ndarray, columns: int, zoom: int) -> None:
    palette = np.arange(256, dtype=np.uint8).repeat(3).reshape(256, 3)
    palette[_MASK_INDEX] = _MASK_COLOUR
    shades, last = np.where(images == _MASK_INDEX, 0, images), int(revealed_at.max())
    frames = []
    for passes in np.linspace(0, last, 1 + min(last, _MAX_FRAMES)):
        frames.append(_zoomed(tiled(np.where(revealed_at > passes, _MASK_INDEX, shades), columns), zoom))
        frames[-1].putpalette(palette.tobytes())
    milliseconds = [600, *[80] * (len(frames) - 2), 3000]
    frames[0].save(path, "GIF", save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)


def as_text(images: np.ndarray, line_width: int) -> str:
    """(n, height, width) pixels, which may be masked. A character is twice as high as wide, so it shows two."""
    shades = np.ma.filled(images, 0).astype(int)
    shades = np.pad(shades, ((0, 0), (0, shades.shape[1] % 2), (0, 0)), mode="edge")
    characters = np.array(list(_RAMP))[(shades[:, ::2] + shades[:, 1::2]) * len(_RAMP) // 512]
    characters[np.ma.getmaskarray(images)[:, ::2]] = _MASK
    beside = max(1, (line_width + 1) // (images.shape[2] + 1))
    bands = (characters[start : start + beside].swapaxes(0, 1) for start in range(0, len(images), beside))
    return "\n\n".join("\n".join("│".join(map("".join, line)).rstrip() for line in band) for band in bands)


def read_given(name: str, height: int, width: int, erase: Sequence[int] | None) -> np.ma.MaskedArray:
    """The file in grey at the model's size, masked where it is transparent or in the box `erase`."""
    try:
        with Image.open(
            Path(name).expanduser(), formats=["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP"]
        ) as file:
            if file.width * file.height > _MOST_PIXELS:
                raise Image.DecompressionBombError("it is larger than 4,096 × 4,096")
            upright = ImageOps.exif_transpose(file)
            if upright.mode.startswith("I"):  # 16 bits, which `convert` would clip
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            grey, alpha = upright.convert("RGBA").convert("LA").split()
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"image={name} cannot be read: {cause}. Name a PNG or JPEG file.") from None
    if grey.height * width != grey.width * height:
        raise UserError(
            f"image={name} is {grey.height} × {grey.width}, and the model draws {height} × {width}. "
            "Crop it to those proportions."
        )
    pixels, opacity = (
        np.asarray(band.resize((width, height), Image.Resampling.BOX)) for band in (grey, alpha)
    )
    erased = opacity < 128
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
    return np.ma.array(pixels, mask=erased)


def _zoomed(picture: np.ndarray, zoom: int) -> Image.Image:
    return Image.fromarray(picture.astype(np.uint8).repeat(zoom, axis=0).repeat(zoom, axis=1))
