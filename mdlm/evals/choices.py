"""Scores an answer given its question, for multiple choice and cloze tasks (LLaDA, arXiv 2502.09992)."""

import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from mdlm.evals.bound import NATS, BoundEstimator
from mdlm.loss.scorer import autocast
from mdlm.rows import Rows
from mdlm.sampling import Canvas, Network
from mdlm.sampling.network import DecodeRequest

Pair = tuple[list[int], list[int]]  # a question, which stays clean, and its answer


def windows(question: list[int], answer: list[int], context: int) -> Iterator[Pair]:
    """Rows that fit the context and score each token of the answer once, after as much as fits before it."""
    size = context if len(answer) + bool(question) <= context else (context + 1) // 2
    for start in range(0, len(answer), size):
        part, before = answer[start : start + size], question + answer[:start]
        yield before[max(0, len(before) + len(part) - context) :], part


def log_likelihoods(estimator: BoundEstimator, pairs: Sequence[Pair], batch_size: int) -> np.ndarray:
    """In expectation a lower bound for each answer, and exact for one token or an autoregressive model."""
    starts = np.array([len(question) for question, _ in pairs])[:, None]
    ends = starts + np.array([len(answer) for _, answer in pairs])[:, None]
    columns = np.arange(ends.max())
    tokens = np.zeros((len(pairs), len(columns)), np.int64)
    tokens[columns < ends] = np.concatenate([question + answer for question, answer in pairs])
    loss_mask = (starts <= columns) & (columns < ends) & (tokens != estimator.scorer.model.vocabulary.mask_id)
    rows = Rows(tokens, loss_mask, segments=(columns >= ends).astype(np.int64))
    # The masks follow from the text, not from its place in a batch. Answers to one question share them, which
    # steadies their comparison, and different questions do not, so that the noise averages out.
    streams = np.array([zlib.crc32(repr(question or answer).encode()) for question, answer in pairs])
    return -estimator.tally(rows, streams, batch_size)[:, NATS]


@torch.no_grad()
def is_greedy(network: Network, pairs: Sequence[Pair]) -> np.ndarray:
    """Whether decoding as many tokens at temperature 0, surest first, gives the answer.

    A row drops out at its first wrong token, so most cost one pass.
    """
    truths = [np.array(question + answer) for question, answer in pairs]
    masks = [Canvas([*question, *[None] * len(answer)]).masked for question, answer in pairs]
    right = np.ones(len(pairs), bool)
    while rows := [row for row in np.flatnonzero(right) if masks[row].any()]:
        feeds = []
        for row in rows:
            end = next(network.spans(masks[row], None)).window.stop
            feeds.append(
                DecodeRequest(
                    0, truths[row][:end], masks[row][:end], range(end), np.flatnonzero(masks[row][:end])
                )
            )
        with autocast(network.device, network.dtype):
            hidden = network.hidden(feeds).split([len(feed.wanted) for feed in feeds])
            for row, feed, states in zip(rows, feeds, hidden, strict=True):
                confidence, tokens = network.logits(states).softmax(-1).max(-1)
                best = int(confidence.argmax())
                masks[row][feed.wanted[best]] = False
                right[row] = int(tokens[best]) == truths[row][feed.wanted[best]]
    return right
