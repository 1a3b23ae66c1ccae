"""Finds and reads IDX and Parquet files of labelled greyscale images."""

import io
import json
import math
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mdlm.core.pixels import MOST_PIXELS
from mdlm.data.chat import plain_keys
from mdlm.data.decoding import content_suffix, open_bytes
from mdlm.data.records import PARQUET_SUFFIXES, read_records
from mdlm.data.remote import list_files
from mdlm.data.splits import TEST, has_phrase, split_of
from mdlm.errors import UserError

_FORMATS = "Parquet files, or IDX pairs named like train-images-idx3-ubyte and train-labels-idx1-ubyte"
_IDX = re.compile(r"(?i)(?P<stem>.*?)(?P<kind>images|labels)([-._]idx\d?)?([-._]ubyte)?(\.(gz|bz2|xz|zst))?")


class Labelled(NamedTuple):
    images: np.ndarray  # (n, height, width) uint8
    labels: np.ndarray  # (n,) int64
    images_file: Path
    labels_file: Path
    classes: int | None = None  # if the file says


def find_splits(path: str, key: str) -> dict[str, list[Path]]:
    """Return the image files of each split that is there. One whose name says no other is for training."""
    listing = list_files(path, key)
    names = [name for name in listing.names if _is_parquet(name) or _IDX.fullmatch(Path(name).name)]
    if not names:
        raise UserError(f"{listing.origin} holds no images. Name {_FORMATS}.")
    listing.fetch(names)
    splits: dict[str, list[Path]] = {}
    for name in names:
        file = listing.root / name if _is_parquet(name) else _idx_file(listing.root / name, "images")
        is_test = has_phrase(name, "test") or has_phrase(name, "t10k")
        files = splits.setdefault(TEST if is_test else split_of(name), [])
        if file in files:  # reached through its labels, or through a compressed copy
            continue
        if files and not (_is_parquet(file) and _is_parquet(files[0]) and file.parent == files[0].parent):
            raise UserError(f"{key} holds more than one set of images: {files[0]}, {file}. Name one.")
        files.append(file)
    return splits


def read_images(path: Path) -> Labelled:
    if _is_parquet(path):
        return _read_parquet(path)
    labels_file = _idx_file(path, "labels")
    images = _read_idx(path, "images", 3)
    labels = _read_idx(labels_file, "labels", 1)
    if len(images) != len(labels):
        raise UserError(f"{path} holds {len(images):,} images, and {labels_file} {len(labels):,} labels.")
    return Labelled(images, labels.astype(np.int64), path, labels_file)


def size_of(images: np.ndarray) -> str:
    return "{} × {}".format(*images.shape[-2:])


def _is_parquet(name: str | Path) -> bool:
    return content_suffix(name) in PARQUET_SUFFIXES


def _idx_file(path: Path, kind: str) -> Path:
    """Return the images or the labels of a pair, given either. A plain file goes before its compressed copy."""
    stem = _IDX.sub(r"\g<stem>", path.name)
    for file in sorted(path.parent.iterdir()):
        if _IDX.fullmatch(file.name) and file.name.lower().startswith(stem.lower() + kind) and file.is_file():
            return file
    raise UserError(f"{path} has no {stem}{kind} file beside it. Put both in one folder.")


def _read_idx(path: Path, kind: str, dimensions: int) -> np.ndarray:
    with open_bytes(path) as file:
        header = file.read(4 + 4 * dimensions)
        if not bytes([0, 0, 8, dimensions]).startswith(header[:4]):
            raise UserError(f"{path} is not an IDX file of {kind}, as unsigned bytes. Name {_FORMATS}.")
        if len(header) < 4 + 4 * dimensions:
            raise EOFError("it ends inside its header")
        shape = struct.unpack_from(f">{dimensions}I", header, 4)
        _check_size(path, shape)
        if len(content := file.read(math.prod(shape) + 1)) != math.prod(shape):
            raise EOFError(f"it does not have the {math.prod(shape):,} bytes that {shape[0]:,} {kind} take")
    return np.frombuffer(content, np.uint8).reshape(shape)


def _read_parquet(path: Path) -> Labelled:
    """Read the Hub's layout: an encoded picture and an integer label a row."""
    from pyarrow import parquet

    images: list[np.ndarray] = []
    labels = []
    for place, record in read_records(path):
        fields = plain_keys(record)
        if not fields.keys() & {"image", "img"} or not fields.keys() & {"label", "labels"}:
            raise UserError(f"{path} needs the columns image and label, and has {', '.join(record):.200}.")
        images.append(_decode_image(fields.get("image", fields.get("img")), place))
        labels.append(fields.get("label", fields.get("labels")))
        if type(labels[-1]) is not int or abs(labels[-1]) >= 2**63:
            raise UserError(f"{place}: the label is {labels[-1]!r:.40}. Number the classes from 0.")
        if images[-1].shape != images[0].shape:
            sizes = f"the image is {size_of(images[-1])}, and the first is {size_of(images[0])}"
            raise UserError(f"{place}: {sizes}. Resize them to one size.")
        _check_size(path, (len(images), *images[0].shape))
    _check_size(path, (len(images),))
    classes = None
    with open_bytes(path) as file, suppress(KeyError, TypeError, ValueError):  # `datasets` lists them here
        features = json.loads(parquet.read_schema(file).metadata[b"huggingface"])["info"]["features"]
        classes = len((plain_keys(features).get("label") or features["labels"])["names"])
    return Labelled(np.stack(images), np.array(labels), path, path, classes)


def _decode_image(cell: Any, place: str) -> np.ndarray:
    content: Any = cell.get("bytes") if isinstance(cell, dict) else cell
    try:
        image = Image.open(io.BytesIO(content), formats=["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP"])
        colours = np.asarray(image.convert("RGBA"))
    except (OSError, SyntaxError, TypeError, ValueError, Image.DecompressionBombError):
        raise UserError(f"{place}: the image cannot be decoded. Store the bytes of a PNG there.") from None
    if image.mode.startswith(("I", "F")) or (colours[..., :3] != colours[..., :1]).any():
        raise UserError(f"{place}: the image is {image.mode}, not 8-bit greyscale. Convert the images.")
    if (colours[..., 3] < 255).any():  # a drawing program's ink may be in its opacity alone
        raise UserError(f"{place}: the image is partly transparent. Give the images a background.")
    return colours[..., 0].copy()


def _check_size(path: Path, shape: tuple[int, ...]) -> None:
    if not math.prod(shape):
        raise UserError(f"{path} is empty. Name other data.")
    if math.prod(shape[1:]) > MOST_PIXELS:
        raise UserError(f"{path}: images of {shape[1]} × {shape[2]} exceed {MOST_PIXELS:,} pixels.")
    if math.prod(shape) > 2**32:  # they are held in memory
        raise UserError(f"{path} is past the limit of 4 GiB, unpacked. Use a part of it.")
