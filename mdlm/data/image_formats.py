"""Labelled greyscale images from IDX and Parquet files."""

import io
import json
import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from mdlm.core.pixels import MOST_PIXELS
from mdlm.data.decoding import open_bytes
from mdlm.data.records import columnar_records, parquet_metadata
from mdlm.errors import UserError

_MOST_BYTES = 2**32  # of a file's pixels, which are held in memory
_UNSIGNED_BYTES = b"\0\0\x08"
_IMAGE_COLUMNS, _LABEL_COLUMNS = ("image", "img"), ("label", "labels")


@dataclass(frozen=True)
class Labelled:
    images: np.ndarray  # (n, height, width) uint8
    labels: np.ndarray  # (n,) int64
    images_file: Path
    labels_file: Path
    classes: int | None = None  # if the file says


def read_idx(images_file: Path, labels_file: Path) -> Labelled:
    images, labels = _idx_array(images_file, "images", 3), _idx_array(labels_file, "labels", 1)
    if len(images) != len(labels):
        raise UserError(
            f"{images_file} holds {len(images):,} images, and {labels_file} {len(labels):,} labels. "
            "Use two files of the same split."
        )
    return Labelled(images, labels.astype(np.int64), images_file, labels_file)


def _idx_array(path: Path, content: str, dimensions: int) -> np.ndarray:
    with open_bytes(path) as file:
        return _read_idx(file, path, content, dimensions)


def _read_idx(file: BinaryIO, path: Path, content: str, dimensions: int) -> np.ndarray:
    start = 4 + 4 * dimensions
    data, magic = bytearray(file.read(start)), _UNSIGNED_BYTES + bytes([dimensions])
    if not magic.startswith(data[:4]):
        raise UserError(
            f"{path} is not an IDX file of {content}: it starts {data[:4].hex(' ')}, not {magic.hex(' ')}. "
            f"Name one of unsigned bytes in {dimensions} dimension{'s' * (dimensions > 1)}."
        )
    if len(data) < start:
        raise UserError(f"{path} is truncated: it ends inside its header. Copy or download it again.")
    shape = struct.unpack_from(f">{dimensions}I", data, 4)
    _check_size(path, shape)
    size = start + math.prod(shape)
    data += file.read(size - start + 1)
    if len(data) != size:
        trouble = f"truncated: it has {len(data):,} of" if len(data) < size else "damaged: it goes on past"
        raise UserError(
            f"{path} is {trouble} the {size:,} bytes that {shape[0]:,} {content} take. Copy or download it again."
        )
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def read_parquet(path: Path) -> Labelled:
    """As the Hub stores image datasets: a struct whose `bytes` are a PNG or the like, and an integer."""
    columns: list[str] = []

    def wanted(present: list[str]) -> list[str]:
        for names in (_IMAGE_COLUMNS, _LABEL_COLUMNS):
            if not (found := [column for column in present if column.strip().lower() in names]):
                raise UserError(
                    f"{path} has no column {' or '.join(names)}, only {', '.join(present):.200}. Rename one."
                )
            columns.append(found[0])
        return columns

    images: list[np.ndarray] = []
    labels: list[int] = []
    for place, record in columnar_records(path, wanted):
        image, label = _decoded(record[columns[0]], f"{path}, {place}"), record[columns[1]]
        if type(label) is not int or abs(label) >= 2**63:
            raise UserError(f"{path}, {place}: the label is {label!r:.40}. Number the classes from 0.")
        if images and image.shape != images[0].shape:
            raise UserError(
                f"{path}, {place}: the image is {size_of(image)}, and the first is {size_of(images[0])}. "
                "Resize them to one size."
            )
        images.append(image)
        labels.append(label)
        _check_size(path, (len(images), *image.shape))
    _check_size(path, (len(images),))
    return Labelled(np.stack(images), np.array(labels), path, path, _declared_classes(path, columns[1]))


def size_of(images: np.ndarray) -> str:
    return "{} × {}".format(*images.shape[-2:])


def _decoded(cell: Any, place: str) -> np.ndarray:
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    if not isinstance(content, bytes):
        raise UserError(f"{place} holds no encoded image. Store each as the bytes of a PNG, as the Hub does.")
    try:
        with Image.open(io.BytesIO(content), formats=["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP"]) as image:
            _check_size(place, (1, image.height, image.width))
            if image.mode == "L":
                return np.asarray(image)
            colours = None if image.mode.startswith(("I", "F")) else np.asarray(image.convert("RGBA"))
    except UserError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        raise UserError(f"{place}: the image cannot be decoded. Copy or download the file again.") from None
    if colours is None or (colours[..., :3] != colours[..., :1]).any():
        raise UserError(f"{place}: the image is {image.mode}, not 8-bit greyscale. Convert the images.")
    if (colours[..., 3] < 255).any():  # a drawing program's ink may be in its opacity alone
        raise UserError(f"{place}: the image is partly transparent. Give the images a background.")
    return colours[..., 0]


def _declared_classes(path: Path, column: str) -> int | None:
    """The `datasets` library lists the names of the classes in the schema."""
    try:
        return len(json.loads(parquet_metadata(path)[b"huggingface"])["info"]["features"][column]["names"])
    except (KeyError, TypeError, ValueError, RecursionError):
        return None


def _check_size(place: object, shape: tuple[int, ...]) -> None:
    if not math.prod(shape):
        raise UserError(f"{place} is empty. Name other data.")
    if math.prod(shape[1:]) > MOST_PIXELS:
        raise UserError(
            f"{place}: images of {shape[1]:,} × {shape[2]:,} are past the limit of {MOST_PIXELS:,} pixels. "
            "Shrink them."
        )
    if math.prod(shape) > _MOST_BYTES:
        raise UserError(f"{place} is past the limit of 4 GiB, unpacked. Use a part of it.")
