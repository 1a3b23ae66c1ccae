"""The one sampling loop.

Each sequence is a coroutine on the host with a random stream of its own, so it knows nothing of its neighbours.
It yields a query whenever it needs the network, and the queries of a batch share a forward pass.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, SkipValidation
from torch import Tensor

from mdlm.config.instantiate import checked
from mdlm.core import rng
from mdlm.errors import Count, NonNegative, UserError
from mdlm.loss.scorer import autocast
from mdlm.sampling.canvas import Canvas, grow
from mdlm.sampling.network import DecodeRequest, KeyValues, Network, Span
from mdlm.sampling.strategies import (
    Ancestral,
    Budget,
    Caching,
    Even,
    ExactCache,
    Move,
    NoCache,
    Order,
    Pace,
    Random,
    Threshold,
)

_CHUNK_LOGITS = 2**24


@dataclass(frozen=True)
class _Query:
    requests: list[DecodeRequest]  # the sequence and, under guidance, its copy with the condition masked
    uniform: np.ndarray  # for each wanted position, the number that draws its candidate
    uses_cache: bool


_Answer = tuple[np.ndarray, np.ndarray]  # a candidate and its score for each wanted position
_Coroutine = Generator[_Query, _Answer, None]
_Watchers = Sequence[Callable[[], None]]


@dataclass(frozen=True)
class Sampler:
    """conf/sampler/base/keys.yaml explains the fields. Their defaults are those of `sampler=default`."""

    pace: Pace = field(default_factory=Even)
    order: SkipValidation[Order] = field(default_factory=Random)
    cache: SkipValidation[Caching] = field(default_factory=ExactCache)
    block_size: Count | None = None
    temperature: NonNegative = 1.0
    top_k: Count | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    guidance: NonNegative = 0.0
    eos_last: bool = False
    stop_at_eos: bool = True

    def __post_init__(self) -> None:
        numbers = ("block_size", "temperature", "top_k", "top_p", "guidance")
        checked(Sampler, {key: getattr(self, key) for key in numbers}, "sampler")  # when it is made in Python
        for key, part, kind in (("order", self.order, Order), ("cache", self.cache, Caching)):
            if not isinstance(part, kind):
                raise UserError(
                    f"sampler.{key} is a group, chosen with a slash. Write sampler/{key}={part}, "
                    f"or in Python pass an instance of mdlm.sampling.{kind.__name__}."
                )
        if isinstance(self.pace, Threshold) and self.order.blind:
            raise UserError(
                "sampler: a threshold needs scores, which a random order lacks. Add sampler/order=confidence."
            )

    @property
    def draws_exactly(self) -> bool:
        """Whether every token is drawn once, from the model's own probabilities, at a place that is chosen blindly."""
        is_plain = self.temperature == self.top_p == 1 and not (self.top_k or self.guidance or self.eos_last)
        is_exact = isinstance(self.pace, Even | Ancestral) and isinstance(self.cache, ExactCache | NoCache)
        return is_plain and is_exact and self.order.blind

    def check(self, network: Network, canvases: Sequence[Canvas] = ()) -> None:
        """Refuse what the network cannot run, or its objective did not train it for."""
        if not network.model.cacheable and not isinstance(self.cache, ExactCache | NoCache):
            raise UserError(
                "A model with convolutions, a time input or image labels runs the whole sequence at every step, "
                "so its keys cannot be cached. Set sampler/cache=none, or leave it at sampler/cache=exact."
            )
        if network.sees_ahead:
            return
        if self.guidance and not network.model.vocabulary.image:  # labels are dropped under any objective
            raise UserError(
                "sampler.guidance masks the prompt, and a block or autoregressive model has only seen clean "
                "text before its block. Set sampler.guidance=0, or use a model trained with objective=mdlm."
            )
        if any(canvas.has_gaps for canvas in canvases):
            raise UserError(
                "A block or autoregressive model cannot fill a gap: it does not see the text after it. "
                "Continue a prompt instead, or use a model trained with objective=mdlm."
            )

    @torch.no_grad()
    def fill(
        self,
        network: Network,
        canvases: Sequence[Canvas],
        seed: int = 0,
        watchers: _Watchers = (),
        batch_size: int | None = None,
    ) -> None:
        """Fill the canvases in place, `batch_size` at a time: as soon as one is done, the next takes its place.

        `watchers` are called after each step.
        """
        self.check(network, canvases)
        batch_size = batch_size or max(len(canvases), 1)
        with autocast(network.device, network.dtype):  # entered once, so that the weights are cast once
            for attempt in itertools.count():  # a text that has not ended goes on, while its canvas has room
                growing = [canvas for canvas in canvases if canvas.room]
                for start in range(0, len(growing), batch_size):
                    grow(network, growing[start : start + batch_size])
                longest_first = deque(sorted(canvases, key=len, reverse=True))
                slots = range(min(batch_size, len(canvases)))
                length = max(map(len, canvases), default=0)
                self._run(
                    network,
                    [self._decode(network, longest_first, slot, seed, attempt) for slot in slots],
                    length,
                    watchers,
                )
                canvases = [canvas for canvas in canvases if canvas.room]
                if not canvases or not self.stop_at_eos:
                    return

    def _decode(
        self, network: Network, queue: deque[Canvas], slot: int, seed: int, attempt: int
    ) -> _Coroutine:
        """Fill one canvas of the queue after another, in one slot of the batch."""
        while queue:
            canvas = queue.popleft()
            random = rng.generator(seed, "sample", canvas.index, attempt)
            yield from _Decoder(self, network, canvas, slot, random).decode()

    def _run(self, network: Network, coroutines: list[_Coroutine], length: int, watchers: _Watchers) -> None:
        batch_size = 2 * len(coroutines) if self.guidance else len(coroutines)
        caches = [KeyValues(batch_size, min(length, network.context)) for _ in network.model.layers]
        waiting = {coroutine: query for coroutine in coroutines if (query := next(coroutine, None))}
        while waiting:
            answers = self._answer(network, list(waiting.values()), caches)
            for coroutine, answer in zip(list(waiting), answers, strict=True):
                try:
                    waiting[coroutine] = coroutine.send(answer)
                except StopIteration:
                    del waiting[coroutine]
            for watch in watchers:
                watch()

    def _answer(self, network: Network, queries: list[_Query], caches: list[KeyValues]) -> list[_Answer]:
        """Run one forward pass, and draw and score a candidate for every wanted position."""
        requests = [request for query in queries for request in query.requests]
        hidden = network.hidden(requests, caches if any(query.uses_cache for query in queries) else None)
        if self.guidance:  # the head is linear, so this mixes the logits, without -inf turning into NaN
            parts = hidden.split([len(request.wanted) for request in requests])
            hidden = torch.cat(parts[1::2]).lerp(torch.cat(parts[::2]), 1 + self.guidance)
        device = "cpu" if network.device.type == "mps" else network.device  # MPS has no float64
        uniform = torch.from_numpy(np.concatenate([query.uniform for query in queries])).to(device)
        chunk = max(1, _CHUNK_LOGITS // network.model.vocabulary.size)
        candidates = []
        scores = []
        for states, numbers in zip(hidden.split(chunk), uniform.split(chunk), strict=True):
            logits = network.logits(states).to(device).double()
            if not logits.amax(-1).isfinite().all():
                raise UserError("The logits are not finite: training diverged. Use earlier weights.")
            candidates.append(draw(logits, numbers, self.temperature, self.top_k, self.top_p))
            scores.append(self.order.scores(logits, candidates[-1]))
        all_candidates = torch.cat(candidates).cpu().numpy()
        all_scores = torch.cat(scores).cpu().numpy()
        edges = itertools.accumulate((len(query.uniform) for query in queries), initial=0)
        slices = itertools.starmap(slice, itertools.pairwise(edges))
        return [(all_candidates[each], all_scores[each]) for each in slices]


@dataclass
class _Decoder:
    """Fills one canvas, span by span."""

    sampler: Sampler
    network: Network
    canvas: Canvas
    batch_index: int
    random: np.random.Generator

    def decode(self) -> _Coroutine:
        canvas = self.canvas
        total = int(canvas.masked.sum())
        done = 0
        previous = None
        for span in self.network.spans(canvas.masked.copy(), self.sampler.block_size):
            stale_from = span.window.start
            if previous and previous.window.start == span.window.start:
                stale_from = previous.block.start  # its keys were made while it still held masks
            positions = np.array(span.decoded)[canvas.masked[span.decoded.start : span.decoded.stop]]
            yield from self._decode_span(span, positions, stale_from, Budget(done, len(positions), total))
            done += len(positions)
            previous = span
            if self.sampler.stop_at_eos and self.network.stop_ids:
                canvas.cut_at(self.network.stop_ids)
            if canvas.has_ended:
                return

    def _decode_span(self, span: Span, positions: np.ndarray, stale_from: int, budget: Budget) -> _Coroutine:
        sampler = self.sampler
        masked = self.canvas.masked
        recomputed = sampler.cache.recomputed(span)
        is_first = True
        for move in sampler.pace.moves(budget, lambda: int(masked[positions].sum()), self.random):
            wanted = positions[masked[positions]]
            revealed = positions[~masked[positions]]
            if move.count:
                if sampler.order.blind:  # with eos_last, any position may have to stand in for an end token
                    wanted = self.random.permutation(wanted)[: None if sampler.eos_last else move.count]
                run = range(min(stale_from, recomputed.start), span.window.stop) if is_first else recomputed
                requests = self._requests(span.window, run, wanted)
                uniform = self.random.random(len(wanted))
                candidates, scores = yield _Query(requests, uniform, recomputed != span.window)
                chosen = self._chosen(move, candidates, scores)
                self.canvas.reveal(wanted[chosen], candidates[chosen], scores[chosen])
                is_first = False
            if move.remask:
                masked[revealed] = self.random.random(len(revealed)) < move.remask

    def _requests(self, window: range, run: range, wanted: np.ndarray) -> list[DecodeRequest]:
        offset = window.start
        tokens = self.canvas.tokens[offset : window.stop]
        masked = self.canvas.masked[offset : window.stop]
        index = 2 * self.batch_index if self.sampler.guidance else self.batch_index
        request = DecodeRequest(tokens, masked, wanted - offset, run.start - offset, run.stop - offset, index)
        if not self.sampler.guidance:
            return [request]
        unconditional = masked | self.canvas.condition[offset : window.stop]
        return [request, replace(request, masked=unconditional, cache_index=index + 1)]

    def _chosen(self, move: Move, candidates: np.ndarray, scores: np.ndarray) -> np.ndarray | slice:
        """Return the indices of the candidates to reveal."""
        if move.count >= len(candidates):
            return slice(None)
        is_last = self.sampler.eos_last & np.isin(candidates, self.network.stop_ids)
        count = max(move.count, np.count_nonzero((scores >= move.threshold) & ~is_last))
        return np.lexsort((_ranks(scores), is_last))[:count]


def draw(logits: Tensor, uniform: Tensor, temperature: float, top_k: int | None, top_p: float) -> Tensor:
    """Draw n tokens from (n, vocabulary) logits, by inverting the CDF at (n,) numbers in [0, 1).

    Both are float64: in float32, rare tokens win too seldom, which acts as a lower temperature and flatters
    generative perplexity (arXiv 2409.02908).
    """
    if temperature == 0:
        return logits.argmax(-1)
    if temperature != 1:
        logits = (logits - logits.amax(-1, keepdim=True)) / temperature
    if top_k is not None and top_k < logits.shape[1]:
        top = logits.topk(top_k)
        logits = torch.full_like(logits, -math.inf).scatter(1, top.indices, top.values)
    probabilities = logits.softmax(-1)
    if top_p < 1:
        ranked, tokens = probabilities.sort(dim=-1, descending=True, stable=True)
        probabilities = probabilities.scatter(1, tokens, ranked * (ranked.cumsum(-1) - ranked < top_p))
    cumulative = probabilities.cumsum_(-1)
    # The point lies in (0, total], where the first token to reach it has a probability above 0.
    return torch.searchsorted(cumulative, (1 - uniform[:, None]) * cumulative[:, -1:])[:, 0]


def _ranks(scores: np.ndarray) -> np.ndarray:
    """Rank the scores from 0 for the best. Those that differ only by rounding share a rank.

    On an empty canvas all positions score alike, and rounding, which changes with the batch, must not decide.
    """
    falling = np.argsort(-scores)
    drops = -np.diff(scores[falling], prepend=scores.max()) > 1e-5 * scores[falling] + 1e-8
    return np.cumsum(drops)[np.argsort(falling)]
