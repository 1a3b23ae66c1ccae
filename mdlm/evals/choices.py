"""Scores an answer given its question, for multiple choice and cloze tasks (LLaDA, arXiv 2502.09992)."""

import zlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from mdlm.evals.bound import NATS, BoundEstimator
from mdlm.rows import Rows
from mdlm.sampling.network import DecodeRequest, Network

Pair = tuple[list[int], list[int]]  # a question, which stays clean, and its answer


def windows(question: list[int], answer: list[int], context: int) -> Iterator[Pair]:
    """Yield pairs that fit the context and score each token of the answer once, after as much as fits."""
    size = context if len(answer) + bool(question) <= context else (context + 1) // 2
    for start in range(0, len(answer), size):
        part = answer[start : start + size]
        before = question + answer[:start]
        yield before[max(0, len(before) + len(part) - context) :], part


def log_likelihoods(estimator: BoundEstimator, pairs: Sequence[Pair], batch_size: int) -> np.ndarray:
    """Return each answer's ELBO, which is exact for one token or an autoregressive model."""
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
    """Return whether decoding as many tokens at temperature 0, surest first, gives each answer.

    A sequence drops out at its first wrong token, so most cost one forward pass.
    """
    truths = [np.array(question + answer) for question, answer in pairs]
    masks = [np.arange(len(question + answer)) >= len(question) for question, answer in pairs]
    is_right = np.ones(len(pairs), bool)
    while unfinished := [index for index in np.flatnonzero(is_right) if masks[index].any()]:
        requests = []
        for index in unfinished:
            end = next(network.spans(masks[index], None)).window.stop
            masked = masks[index][:end]
            requests.append(DecodeRequest(truths[index][:end], masked, np.flatnonzero(masked)))
        for index, request, logits in zip(unfinished, requests, network.predict(requests), strict=True):
            confidence, tokens = logits.softmax(-1).max(-1)
            best = int(confidence.argmax())
            position = request.wanted[best]
            masks[index][position] = False
            is_right[index] = int(tokens[best]) == truths[index][position]
    return is_right
