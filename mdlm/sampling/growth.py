"""`length=auto`: a canvas grows until the model expects EOS padding at its end (DAEDAL, arXiv 2508.00819)."""

from collections.abc import Sequence

import numpy as np

from mdlm.sampling.canvas import Canvas
from mdlm.sampling.network import DecodeRequest, Network

FIRST_LENGTH = 16
_LONGEST_PROBE = 32  # positions


def grow(network: Network, canvases: Sequence[Canvas]) -> None:
    """Add masks to each canvas until its last quarter is more likely end tokens than text, or it has no room."""
    for canvas in canvases:
        # A model that does not see ahead is not influenced by the canvas, and stops at its end token anyway.
        canvas.extend(FIRST_LENGTH if network.sees_ahead and network.stop_ids else canvas.room)
    while canvases := [canvas for canvas in canvases if canvas.room]:
        feeds = []
        for canvas in canvases:
            probe = min(_trailing_masks(canvas) // 4, _LONGEST_PROBE)
            wanted = np.arange(len(canvas) - probe, len(canvas))
            feeds.append(DecodeRequest(0, canvas.tokens, canvas.masked, range(len(canvas)), wanted))
        hidden = network.hidden(feeds).split([len(feed.wanted) for feed in feeds])
        too_short = []
        for canvas, states in zip(canvases, hidden, strict=True):
            canvas.passes += 1
            if network.logits(states).softmax(-1)[:, list(network.stop_ids)].sum(-1).mean() < 0.5:
                canvas.extend(max(8, _trailing_masks(canvas) // 8))
                too_short.append(canvas)
        canvases = too_short


def _trailing_masks(canvas: Canvas) -> int:
    return len(canvas) - 1 - int(np.flatnonzero(~canvas.masked).max(initial=-1))
