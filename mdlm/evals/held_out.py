"""What `evaluate` takes from a source: the bound over all of it, and passages to set beside samples."""

from collections.abc import Callable, Iterable

import numpy as np

from mdlm.data import Source
from mdlm.errors import UserError
from mdlm.evals.bound import TOKENS, Bound, BoundEstimator


def bound_of(
    source: Source,
    estimator: BoundEstimator,
    seq_len: int,
    batch_size: int,
    progress: Callable[[range], Iterable[int]] = iter,
) -> Bound:
    """Every token counts once, those of the last, short row too."""
    count, tallies = source.count(seq_len), []
    for start in progress(range(0, count, batch_size)):
        indices = np.arange(start, min(start + batch_size, count))
        tallies.append(estimator.tally(source.ordered(indices, seq_len), indices, batch_size))
    if not any(tally[:, TOKENS].any() for tally in tallies):
        raise UserError("data.path holds no token to score. Name a file with text in it.")
    return Bound.of(np.concatenate(tallies), estimator.draws)


def passages(source: Source, length: int, count: int, mask_id: int) -> list[np.ndarray]:
    """Up to `count` runs of exactly `length` tokens, evenly spread and without overlap."""
    whole = min(source.count(length), source.tokens // length)
    indices = np.linspace(0, whole, min(count, whole), endpoint=False).astype(np.int64)
    rows = source.ordered(indices, length) if whole else None
    if rows is None or not (rows.loss_mask | (rows.tokens == mask_id)).all():  # chat has prompts and padding
        raise UserError(
            f"samples= are compared with plain text of the same length, and data.path has no {length} tokens "
            "of it in a row. Lower length=, or name a longer text."
        )
    return list(rows.tokens)
