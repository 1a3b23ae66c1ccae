"""The labelled images that `data.path` names, opened as a corpus."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from mdlm.core.pixels import MOST_CLASSES, Bins, Classes, ImageFormat
from mdlm.core.rng import generator
from mdlm.data.cache import digest
from mdlm.data.corpus import Corpus
from mdlm.data.image_formats import Labelled, size_of
from mdlm.data.image_listing import find_splits
from mdlm.data.image_source import ImageSource
from mdlm.data.names import VALIDATION
from mdlm.data.remote import check_address, is_remote
from mdlm.data.splits import TEST, TRAIN
from mdlm.data.tokenizer import Tokenizer
from mdlm.errors import Fraction, UserError
from mdlm.vocabulary import Vocabulary

_SOURCE = "images"


@dataclass(frozen=True)
class Images:
    """conf/data/mnist.yaml explains each key. Nothing is read before `open`."""

    path: str
    val_path: str | None = None
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    bins: Bins = 32
    classes: Classes | None = None
    label_dropout: Fraction = 0.1

    # A model's keys are checked against it before any file is read.
    stand_in: ClassVar[Vocabulary] = Vocabulary.of_images(ImageFormat(2, 2, 2, 2))

    def check_paths(self) -> None:
        for key, path in ("data.path", self.path), ("data.val_path", self.val_path):
            if path is not None:
                (check_address if is_remote(path) else find_splits)(path, key)

    def open(self, inherited: Tokenizer | None = None, download: bool = True) -> Corpus:
        """Without `download`, blank images of MNIST's shape stand in for a Hub dataset."""
        if not download and (is_remote(self.path) or is_remote(self.val_path)):
            self.check_paths()
            blank = np.zeros((60_000, 28, 28), np.uint8), np.zeros(60_000, np.int64)
            source = ImageSource(ImageFormat(28, 28, self.bins, self.classes or 10), *blank)
            return self._corpus(source, source, "Not downloaded: the images' size and number are MNIST's.")
        splits = find_splits(self.path, "data.path")
        trained = splits.pop(TRAIN, None) or splits.pop(TEST, None) or splits.pop(VALIDATION)
        if self.val_path is not None:
            splits = find_splits(self.val_path, "data.val_path")
        held_out = splits.get(VALIDATION) or splits.get(TEST) or splits.get(TRAIN) or []
        parts = [file.read() for file in trained]
        height, width = parts[0].images.shape[1:]
        format = ImageFormat(height, width, self.bins, self.classes or _classes_of(parts))
        source = self._source(parts, format)
        if held_out:
            validation = self._source([file.read() for file in held_out], format)
            known = {image.tobytes() for image in validation.images}
            if np.mean([image.tobytes() in known for image in source.images]) > 0.5:
                raise UserError(
                    f"{held_out[0].path} holds the training images, or most of them. Name other validation files, "
                    "or none to hold out a part."
                )
            return self._corpus(
                source,
                validation,
                f"Training on {trained[0].path.name}, validating on {held_out[0].path.name}.",
            )
        return self._corpus(
            *self._split(source), f"Validating on a fixed {self.val_fraction:.3g} of the images."
        )

    def open_whole(self, format: ImageFormat) -> Corpus:
        """As validation data for a model of this format: the test split of `path`, or else the one it has."""
        splits = find_splits(self.path, "data.path")
        files = splits.get(TEST) or splits.get(VALIDATION) or splits[TRAIN]
        source = self._source([file.read() for file in files], format)
        return Corpus(Vocabulary.of_images(format), None, {}, {}, source, _fingerprint(source), self.path)

    def _source(self, parts: Sequence[Labelled], format: ImageFormat) -> ImageSource:
        for part in parts:
            if part.images.shape[1:] != (format.height, format.width):
                raise UserError(
                    f"{part.images_file} holds images of {size_of(part.images)}, and the model is for "
                    f"{format.height} × {format.width}. Resize them, or name other files."
                )
            _check_labels(part, format.classes)
        images, labels = np.concatenate([p.images for p in parts]), np.concatenate([p.labels for p in parts])
        return ImageSource(format, images, labels, self.label_dropout)

    def _split(self, source: ImageSource) -> tuple[ImageSource, ImageSource]:
        """At random, since files are often sorted by class, and alike for every seed."""
        order = generator(0, "held-out images").permutation(len(source.images))
        held = max(1, round(self.val_fraction * len(order)))
        if held >= len(order):
            raise UserError(
                f"data.path={self.path} is too small to hold any out. Add data, or data.val_path."
            )
        kept, out = (
            ImageSource(source.format, source.images[which], source.labels[which], self.label_dropout)
            for which in (order[held:], order[:held])
        )
        return kept, out

    def _corpus(self, source: ImageSource, validation: ImageSource, note: str) -> Corpus:
        return Corpus(
            Vocabulary.of_images(source.format),
            tokenizer=None,
            sources={_SOURCE: source},
            weights={_SOURCE: 1.0},
            validation=validation,
            fingerprint=_fingerprint(source),
            origin=self.path,
            contents={
                _SOURCE: f"{len(source.images):,} images",
                VALIDATION: f"{len(validation.images):,} images",
            },
            notes=(note,),
        )


def _classes_of(parts: Sequence[Labelled]) -> int:
    """What the files declare, or else as far as the labels count on from 0 or 1."""
    if parts[0].classes:
        return min(parts[0].classes, MOST_CLASSES)
    counts = np.bincount(np.concatenate([part.labels for part in parts]).clip(0, MOST_CLASSES))
    return 1 + int(np.argmin([*counts[1:MOST_CLASSES], 0]))


def _check_labels(part: Labelled, classes: int) -> None:
    if len(wrong := np.flatnonzero((part.labels < 0) | (part.labels >= classes))):
        raise UserError(
            f"{part.labels_file}: image {wrong[0] + 1:,} has the label {part.labels[wrong[0]]}, out of the range "
            f"0 to {classes - 1}. Mend the file or, to train on more classes, set data.classes."
        )


def _fingerprint(source: ImageSource) -> str:
    contents = [hashlib.sha256(array.data).hexdigest() for array in (source.images, source.labels)]
    return digest(contents, source.format, source.label_dropout)
