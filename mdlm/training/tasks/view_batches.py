"""Cuts the masked views of any number of sequences into micro-batches, and scores them without gradients."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from mdlm.batch import Batch
from mdlm.diffusion.estimators import Views
from mdlm.parallel.model import ParallelModel
from mdlm.rows import Rows
from mdlm.training.loader import BatchLoader

_Place = tuple[int, int]  # the number of a sequence, and of one of its views


@dataclass(frozen=True)
class ViewBatches:
    """Views that score nothing are left out. Every rank makes one at once, and gets as many micro-batches."""

    sequences: Sequence[Views]
    places: list[list[_Place]]  # of each micro-batch
    batches: list[Batch]

    @staticmethod
    def of(sequences: Sequence[Views], loader: BatchLoader) -> "ViewBatches":
        places = [
            (number, view)
            for number, views in enumerate(sequences)
            for view in np.flatnonzero(views.weights.any(axis=1)).tolist()
        ]
        places.sort(key=lambda place: -len(sequences[place[0]].tokens))  # so that little is padding
        groups = []
        while places:
            size = micro_batch_size(len(sequences[places[0][0]].tokens), loader)
            groups.append(places[:size])
            places = places[size:]
        groups += [[]] * (loader.world.max(max(len(groups), 1)) - len(groups))
        return ViewBatches(sequences, groups, [make_batch(sequences, group, loader) for group in groups])

    def log_probs(self, model: ParallelModel) -> list[np.ndarray]:
        """Return each scored token's log-probability, in the shape of the weights. Call it inside `inference`."""
        found: list[np.ndarray] = [np.zeros(views.weights.shape) for views in self.sequences]
        losses = [model.token_losses(batch) for batch in self.batches]
        for places, batch, weighted in zip(self.places, self.batches, losses, strict=True):
            by_position = np.zeros(batch.masked.shape)
            by_position[batch.masked] = (-weighted.cpu() / batch.weights)[: batch.masked.sum()].numpy()
            for (number, view), row in zip(places, by_position, strict=False):
                found[number][view] = row[: found[number].shape[1]]
        return found


def micro_batch_size(length: int, loader: BatchLoader) -> int:
    return max(1, loader.plan.micro_batch_tokens // _padded(length, loader.stream.shape(1)[1], loader))


def make_batch(sequences: Sequence[Views], places: Sequence[_Place], loader: BatchLoader) -> Batch:
    """Without any places, the micro-batch scores nothing, and only keeps this rank in step with the others."""
    longest = max((len(sequences[number].tokens) for number, _ in places), default=2)
    count = _padded(max(len(places), 1), micro_batch_size(longest, loader), loader)
    shape = (count, _padded(longest, loader.stream.shape(1)[1], loader))
    tokens, segments = np.zeros((2, *shape), np.int64)
    masked = np.zeros(shape, bool)
    weights = np.zeros(shape, np.float32)
    for row, (number, view) in enumerate(places):
        views = sequences[number]
        end = len(views.tokens)
        tokens[row, :end] = views.tokens
        masked[row, :end] = views.masked[view]
        weights[row, :end] = views.weights[view]
        segments[row, end:] = 1
    scored = (weights != 0) & (tokens != loader.mask_id)
    rows = Rows(tokens, scored, segments if segments.any() else None)
    batch = loader.objective.factorization.batch(rows, scored, weights, loader.mask_id, unscored=masked)
    return batch.map(torch.Tensor.pin_memory) if loader.world.device.type == "cuda" else batch


def _padded(size: int, most: int, loader: BatchLoader) -> int:
    """Round a size up to a power of two where each new shape would be compiled."""
    is_compiled = loader.plan.compiled or loader.plan.flex
    return max(size, min(1 << (size - 1).bit_length(), most)) if is_compiled else size
