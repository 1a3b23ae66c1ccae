"""The labelled images that `data.path` names, opened as a corpus."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from mdlm.core.pixels import MOST_CLASSES, NO_LABEL, Bins, Classes, ImageFormat
from mdlm.core.rng import generator
from mdlm.data.cache import digest
from mdlm.data.corpus import VALIDATION, Corpus
from mdlm.data.image_files import Labelled, find_splits, read_images, size_of
from mdlm.data.remote import check_address, is_remote
from mdlm.data.source import Shuffled, Source
from mdlm.data.splits import TEST, TRAIN
from mdlm.data.tokenizer import Tokenizer
from mdlm.errors import Fraction, UserError
from mdlm.rows import Rows
from mdlm.vocabulary import Vocabulary


@dataclass(eq=False)
class ImageSource(Source):
    """One image a sequence, after its label. Only training drops the label, so validation bounds p(image | label)."""

    format: ImageFormat
    images: np.ndarray  # (n, height, width) uint8
    labels: np.ndarray  # (n,)
    label_dropout: float = 0.0

    def __post_init__(self) -> None:
        self.tokens = self.images.size

    def count(self, seq_len: int) -> int:
        return len(self.images)

    def ordered(self, indices: np.ndarray, seq_len: int) -> Rows:
        tokens = self.format.encode(self.images[indices], self.labels[indices])
        return Rows(tokens, np.tile(np.arange(self.format.length) > 0, (len(tokens), 1)))

    def shuffled(self, name: str, seed: int, lengths: Sequence[int]) -> Shuffled:
        if wrong := set(lengths) - {self.format.length}:
            raise UserError(
                f"An image and its label make a sequence of {self.format.length:,} tokens, not {min(wrong):,}. "
                "Set trainer.seq_len=null, with a curriculum that keeps the length."
            )
        return _DroppingLabels(self, name, seed, len(self.images))

    def only(self, which: np.ndarray) -> "ImageSource":
        return replace(self, images=self.images[which], labels=self.labels[which])


class _DroppingLabels(Shuffled):
    def rows(self, cursor: int, offsets: Sequence[int], seq_len: int) -> Rows:
        rows = super().rows(cursor, offsets, seq_len)
        is_dropped = self.uniform("label dropout", cursor, offsets) < self.source.label_dropout
        rows.tokens[is_dropped, 0] = self.source.format.label_id(NO_LABEL)
        return rows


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
    synthetic_vocabulary: ClassVar[Vocabulary] = Vocabulary.of_images(ImageFormat(2, 2, 2, 2))

    def check_paths(self) -> None:
        for key, path in ("data.path", self.path), ("data.val_path", self.val_path):
            if path is not None:
                (check_address if is_remote(path) else find_splits)(path, key)

    def open(self, inherited: Tokenizer | None = None, download: bool = True) -> Corpus:
        """Return the corpus. Without `download`, a remote dataset is replaced by blank images of MNIST's shape."""
        if not download and (is_remote(self.path) or is_remote(self.val_path)):
            self.check_paths()
            format = ImageFormat(28, 28, self.bins, self.classes or 10)
            blank = ImageSource(format, np.zeros((60_000, 28, 28), np.uint8), np.zeros(60_000, np.int64))
            return self._corpus(blank, blank, "Not downloaded: the images' size and number are MNIST's.")
        splits = find_splits(self.path, "data.path")
        training = splits.pop(TRAIN, None) or splits.pop(TEST, None) or splits.pop(VALIDATION)
        if self.val_path is not None:
            splits = find_splits(self.val_path, "data.val_path")
        parts = list(map(read_images, training))
        height, width = parts[0].images.shape[1:]
        format = ImageFormat(height, width, self.bins, self.classes or _classes_of(parts))
        source = self._source(parts, format)

        if held_out := splits.get(VALIDATION) or splits.get(TEST) or splits.get(TRAIN):
            validation = self._source(list(map(read_images, held_out)), source.format)
            known = {image.tobytes() for image in validation.images}
            if np.mean([image.tobytes() in known for image in source.images]) > 0.5:
                raise UserError(f"{held_out[0]} holds the training images, or most. Name other files.")
            note = f"Training on {training[0].name}, validating on {held_out[0].name}."
            return self._corpus(source, validation, note)
        # At random, since files are often sorted by class, and alike for every seed.
        order = generator(0, "held-out images").permutation(len(source.images))
        if (count := max(1, round(self.val_fraction * len(order)))) >= len(order):
            raise UserError(f"data.path={self.path} is too small to hold any out. Set data.val_path.")
        note = f"Validating on a fixed {self.val_fraction:.3g} of the images."
        return self._corpus(source.only(order[count:]), source.only(order[:count]), note)

    def open_whole(self, format: ImageFormat) -> Corpus:
        """Return the test split of `path`, or else the one that it has, as validation data in a model's format."""
        splits = find_splits(self.path, "data.path")
        files = splits.get(TEST) or splits.get(VALIDATION) or splits[TRAIN]
        source = self._source(list(map(read_images, files)), format)
        return Corpus(Vocabulary.of_images(format), None, {}, {}, source, "", self.path)

    def _source(self, parts: Sequence[Labelled], format: ImageFormat) -> ImageSource:
        for part in parts:
            if part.images.shape[1:] != (format.height, format.width):
                raise UserError(
                    f"{part.images_file} holds images of {size_of(part.images)}, and the model is for "
                    f"{format.height} × {format.width}. Resize them, or name other files."
                )
            if len(wrong := np.flatnonzero((part.labels < 0) | (part.labels >= format.classes))):
                raise UserError(
                    f"{part.labels_file}: image {wrong[0] + 1:,} has the label {part.labels[wrong[0]]}, out of the "
                    f"range 0 to {format.classes - 1}. Mend the file or, for more classes, set data.classes."
                )
        images = np.concatenate([part.images for part in parts])
        labels = np.concatenate([part.labels for part in parts])
        return ImageSource(format, images, labels, self.label_dropout)

    def _corpus(self, source: ImageSource, validation: ImageSource, note: str) -> Corpus:
        hashes = [hashlib.sha256(array.data).hexdigest() for array in (source.images, source.labels)]
        fingerprint = digest(hashes, source.format, source.label_dropout)
        counts = {"images": len(source.images), VALIDATION: len(validation.images)}
        contents = {name: f"{count:,} images" for name, count in counts.items()}
        vocabulary = Vocabulary.of_images(source.format)
        corpus = Corpus(vocabulary, None, {"images": source}, {"images": 1.0}, validation, fingerprint)
        return replace(corpus, origin=self.path, contents=contents, notes=(note,))


def _classes_of(parts: Sequence[Labelled]) -> int:
    """Return the number of classes that the files declare, or else as far as the labels count on from 0 or 1."""
    if parts[0].classes:
        return min(parts[0].classes, MOST_CLASSES)
    counts = np.bincount(np.concatenate([part.labels for part in parts]).clip(0, MOST_CLASSES))
    return 1 + int(np.argmin([*counts[1:MOST_CLASSES], 0]))
