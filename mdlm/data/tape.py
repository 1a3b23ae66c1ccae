"""Shards read as one sequence, with every id checked on the way."""

import bisect
import itertools
import logging
from collections.abc import Sequence

import numpy as np

from mdlm.data.shard import Shard
from mdlm.vocabulary import Vocabulary

log = logging.getLogger(__name__)


class MaskCollisions:
    """Data tokens that equal the mask id. The mask has no logit, so they cannot be scored."""

    def __init__(self, mask_id: int) -> None:
        self.mask_id = mask_id
        self.count = 0

    def record(self, ids: np.ndarray) -> str | None:
        """Count those in `ids`. Only the first finding is put into words."""
        known = self.count
        self.count += int(np.count_nonzero(ids == self.mask_id))
        if known or not self.count:
            return None
        return (
            f"The mask id {self.mask_id} is also a token of the data ({self.count:,} of {ids.size:,} "
            "looked at). Such tokens are left out of the loss."
        )


class ConcatenatedShards:
    def __init__(
        self, shards: Sequence[Shard], vocabulary: Vocabulary, collisions: MaskCollisions | None = None
    ) -> None:
        self.shards = shards
        self.vocabulary = vocabulary
        self.collisions = collisions or MaskCollisions(vocabulary.mask_id)
        self.starts = [0, *itertools.accumulate(map(len, shards))]

    def __len__(self) -> int:
        return self.starts[-1]

    def ids(self, start: int, stop: int) -> np.ndarray:
        tokens = np.empty(stop - start, np.int64)
        self.read(start, tokens, np.empty(len(tokens), bool), None)
        return tokens

    def read(
        self, position: int, tokens: np.ndarray, loss_mask: np.ndarray, opens: np.ndarray | None
    ) -> None:
        """Fill a stretch of one row from `position` on. `opens` is set where an index begins a document."""
        done = 0
        while done < len(tokens):
            number = bisect.bisect_right(self.starts, position + done) - 1
            shard, start = self.shards[number], position + done - self.starts[number]
            ids = shard.ids[start : start + len(tokens) - done]
            shard.check(ids, self.vocabulary.size)
            stop, filled = start + len(ids), slice(done, done + len(ids))
            tokens[filled] = ids
            loss_mask[filled] = True if shard.scored is None else shard.scored[start:stop]
            if opens is not None:
                opens[[done + at - start for at in shard.document_starts(start, stop)]] = True
            done += len(ids)

    def spare_mask_tokens(self, tokens: np.ndarray, loss_mask: np.ndarray) -> None:
        if self.vocabulary.mask_is_token:
            if finding := self.collisions.record(tokens[loss_mask]):
                log.warning(finding)
            loss_mask &= tokens != self.vocabulary.mask_id
