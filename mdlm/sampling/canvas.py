"""One sequence that is being generated. It lives on the host, and is filled in place."""

from collections.abc import Sequence

import numpy as np

from mdlm.sampling.network import DecodeRequest, Network

_FIRST_MASKS = 16
_LONGEST_PROBE = 32  # positions


class Canvas:
    def __init__(
        self,
        template: Sequence[int | None],
        index: int = 0,
        condition_length: int | None = None,
        room: int = 0,
    ) -> None:
        """`template` has None for each token to generate."""
        self.tokens = np.array([token or 0 for token in template], np.int64)  # meaningless where masked
        self.given = np.array([token is not None for token in template], bool)
        self.masked = ~self.given
        self.revealed_at = np.zeros(
            len(template), np.int32
        )  # the forward pass, from 1, that last drew a token
        self.scores = np.zeros(len(template))  # that the sampler's order gave each token when it was drawn
        self.index = index  # with the seed, it decides the random draws
        self.condition_length = condition_length  # guidance hides the given tokens before it; None: all
        self.room = room  # how many masks the sampler may add, until the text ends
        self.passes = 0  # forward passes that the sequence has taken part in
        self.has_ended = False  # at a stop token

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def prompt_length(self) -> int:
        """The position after the last given token, where the continuation starts."""
        return int(np.flatnonzero(self.given).max(initial=-1)) + 1

    @property
    def trailing_masks(self) -> int:
        return len(self) - 1 - int(np.flatnonzero(~self.masked).max(initial=-1))

    @property
    def condition(self) -> np.ndarray:
        return self.given & (np.arange(len(self)) < (self.condition_length or len(self)))

    @property
    def has_gaps(self) -> bool:
        return not self.given[: self.prompt_length].all()

    def reveal(self, positions: np.ndarray, tokens: np.ndarray, scores: np.ndarray) -> None:
        self.passes += 1
        self.scores[positions] = scores
        self.tokens[positions] = tokens
        self.masked[positions] = False
        self.revealed_at[positions] = self.passes

    def extend(self, masks: int) -> None:
        masks = min(masks, self.room)
        self.tokens = np.pad(self.tokens, (0, masks))
        self.given = np.pad(self.given, (0, masks))
        self.revealed_at = np.pad(self.revealed_at, (0, masks))
        self.scores = np.pad(self.scores, (0, masks))
        self.masked = np.pad(self.masked, (0, masks), constant_values=True)
        self.room -= masks

    def cut_at(self, stop_ids: Sequence[int]) -> None:
        """Drop the continuation's first stop token, if it has one, and all after it."""
        stops = np.isin(self.tokens, stop_ids) & ~self.masked
        stops[: self.prompt_length] = False
        if stops.any():
            end = stops.argmax()
            self.tokens = self.tokens[:end]
            self.given = self.given[:end]
            self.masked = self.masked[:end]
            self.revealed_at = self.revealed_at[:end]
            self.scores = self.scores[:end]
            self.room = 0
            self.has_ended = True


def grow(network: Network, canvases: Sequence[Canvas]) -> None:
    """Add masks to each canvas until the model expects EOS padding in its last quarter, or it has no room.

    This is `length=auto`, the first stage of DAEDAL (arXiv 2508.00819).
    """
    for canvas in canvases:
        # A model that does not see ahead is not influenced by the canvas, and stops at its end token anyway.
        canvas.extend(_FIRST_MASKS if network.sees_ahead and network.stop_ids else canvas.room)
    while canvases := [canvas for canvas in canvases if canvas.room]:
        requests = []
        for canvas in canvases:
            probe = min(canvas.trailing_masks // 4, _LONGEST_PROBE)
            wanted = np.arange(len(canvas) - probe, len(canvas))
            requests.append(DecodeRequest(canvas.tokens, canvas.masked, wanted))
        too_short = []
        for canvas, logits in zip(canvases, network.predict(requests), strict=True):
            canvas.passes += 1
            if logits.softmax(-1)[:, list(network.stop_ids)].sum(-1).mean() < 0.5:
                canvas.extend(max(8, canvas.trailing_masks // 8))
                too_short.append(canvas)
        canvases = too_short


def entropy(tokens: np.ndarray) -> float:
    """Return the entropy of one sample's token frequencies, in nats."""
    frequencies = np.unique(tokens, return_counts=True)[1] / len(tokens)
    return float((frequencies * np.log(1 / frequencies)).sum())
