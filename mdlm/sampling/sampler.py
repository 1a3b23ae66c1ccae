"""The one sampling loop.

Each row is a coroutine on the host with a random stream of its own, so it knows nothing of its neighbours.
It yields a query whenever it needs the network, and the queries of a batch share a forward pass.
"""

import itertools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, SkipValidation

from mdlm.config.instantiate import checked
from mdlm.core import rng
from mdlm.errors import Count, NonNegative, UserError
from mdlm.loss.scorer import autocast
from mdlm.sampling.caches import Caching, ExactCache, KeyValues, NoCache
from mdlm.sampling.canvas import Canvas
from mdlm.sampling.growth import grow
from mdlm.sampling.network import DecodeRequest, Network
from mdlm.sampling.orders import Order, Random, ranks
from mdlm.sampling.paces import Even, Move, Pace, Share, Threshold
from mdlm.sampling.spans import Span
from mdlm.sampling.tokens import draw

_CHUNK_LOGITS = 2**24


@dataclass(frozen=True)
class _Query:
    feeds: list[DecodeRequest]  # the row and, under guidance, its twin with the condition masked
    uniform: np.ndarray  # for each wanted position, the number that draws its candidate
    cached: bool
    opens_span: bool


_Answer = tuple[np.ndarray, np.ndarray]  # a candidate and its score for each wanted position
_Row = Generator[_Query, _Answer, None]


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
                raise UserError(f"sampler.{key} is a group, chosen with a slash. Write sampler/{key}={part}.")
        if isinstance(self.pace, Threshold) and self.order.blind:
            raise UserError(
                "sampler: a threshold needs scores, which a random order lacks. Add sampler/order=confidence."
            )

    def check(self, network: Network, canvases: Sequence[Canvas] = ()) -> None:
        """Refuse what the network cannot run, or its objective did not train it for."""
        if not network.model.cacheable and not isinstance(self.cache, ExactCache | NoCache):
            raise UserError(
                "This model must run the whole row at every step, so its keys cannot be cached. "
                "Set sampler/cache=none, or leave it at sampler/cache=exact."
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
        watchers: Sequence[Callable[[], None]] = (),
    ) -> None:
        """Fill the canvases in place, as one batch. `watchers` are called after each forward pass."""
        self.check(network, canvases)
        with autocast(network.device, network.dtype):  # entered once, so that the weights are cast once
            for round_ in itertools.count():  # a text that has not ended goes on, while its canvas has room
                grow(network, [canvas for canvas in canvases if canvas.room])
                randoms = [rng.generator(seed, "sample", canvas.index, round_) for canvas in canvases]
                self._fill_once(network, canvases, randoms, watchers)
                if not (self.stop_at_eos and (canvases := [canvas for canvas in canvases if canvas.room])):
                    return

    def _fill_once(
        self,
        network: Network,
        canvases: Sequence[Canvas],
        randoms: Sequence[np.random.Generator],
        watchers: Sequence[Callable[[], None]],
    ) -> None:
        slots = min(network.context, max(map(len, canvases), default=0))
        caches = [KeyValues(len(canvases) * (2 if self.guidance else 1), slots) for _ in network.model.layers]
        rows = [self._row(network, canvas, number, randoms[number]) for number, canvas in enumerate(canvases)]
        waiting = {row: query for row in rows if (query := next(row, None))}
        while waiting:
            # Opening a span takes a wide pass, so the rows wait to take it together.
            ready = [row for row, query in waiting.items() if not query.opens_span] or list(waiting)
            answers = self._answer(network, [waiting[row] for row in ready], caches)
            for row, answer in zip(ready, answers, strict=True):
                try:
                    waiting[row] = row.send(answer)
                except StopIteration:
                    del waiting[row]
            for watch in watchers:
                watch()

    def _row(self, network: Network, canvas: Canvas, number: int, random: np.random.Generator) -> _Row:
        done, total, last = 0, int(canvas.masked.sum()), None
        for span in network.spans(canvas.masked.copy(), self.block_size):
            share = Share(done, int(canvas.masked[span.decoded].sum()), total)
            # The last block's keys are stale too: they were made while it still held masks.
            stale = last.block.start if last and last.window.start == span.window.start else span.window.start
            yield from self._span(network, canvas, number, span, stale, share, random)
            done, last = done + share.tokens, span
            if self.stop_at_eos and canvas.cut_at(network.stop_ids):
                return

    def _span(
        self,
        network: Network,
        canvas: Canvas,
        number: int,
        span: Span,
        stale: int,
        share: Share,
        random: np.random.Generator,
    ) -> _Row:
        free = np.array(span.decoded)[canvas.masked[span.decoded]]
        again, opens = self.cache.recomputed(span), True
        for move in self.pace.moves(share, lambda: int(canvas.masked[free].sum()), random):
            wanted, shown = free[canvas.masked[free]], free[~canvas.masked[free]]
            if move.count:
                if self.order.blind:
                    wanted = random.permutation(wanted)[: None if self.eos_last else move.count]
                run = range(min(stale, again.start), span.window.stop) if opens else again
                feeds = self._feeds(canvas, number, span, run, wanted)
                answer = yield _Query(feeds, random.random(len(wanted)), again != span.window, opens)
                self._reveal(canvas, move, wanted, answer, network.stop_ids)
                opens = False
            if move.remask:
                canvas.masked[shown] = random.random(len(shown)) < move.remask

    def _feeds(
        self, canvas: Canvas, number: int, span: Span, run: range, wanted: np.ndarray
    ) -> list[DecodeRequest]:
        start, window = span.window.start, slice(span.window.start, span.window.stop)
        run = range(run.start - start, run.stop - start)
        feed = DecodeRequest(number, canvas.tokens[window], canvas.masked[window], run, wanted - start)
        if not self.guidance:
            return [feed]
        unprompted = feed.masked | canvas.condition[window]
        return [replace(feed, row=2 * number), replace(feed, row=2 * number + 1, masked=unprompted)]

    def _reveal(
        self, canvas: Canvas, move: Move, wanted: np.ndarray, answer: _Answer, stop_ids: Sequence[int]
    ) -> None:
        candidates, scores = answer
        last = np.isin(candidates, stop_ids) if self.eos_last else np.zeros(len(candidates), bool)
        count = max(move.count, np.count_nonzero((scores >= move.threshold) & ~last))
        best = np.lexsort((ranks(scores), last))[:count]
        canvas.tokens[wanted[best]], canvas.masked[wanted[best]] = candidates[best], False
        canvas.passes += 1

    def _answer(self, network: Network, queries: list[_Query], caches: list[KeyValues]) -> list[_Answer]:
        feeds = [feed for query in queries for feed in query.feeds]
        hidden = network.hidden(feeds, caches if any(query.cached for query in queries) else None)
        if self.guidance:  # the head is linear, so this mixes the logits, without -inf turning into NaN
            parts = hidden.split([len(feed.wanted) for feed in feeds])
            hidden = torch.cat(parts[1::2]).lerp(torch.cat(parts[::2]), 1 + self.guidance)
        device = "cpu" if network.device.type == "mps" else network.device  # MPS has no float64
        uniform = torch.from_numpy(np.concatenate([query.uniform for query in queries])).to(device)
        chunk = max(1, _CHUNK_LOGITS // network.model.vocabulary.size)
        candidates, scores = [], []
        for states, numbers in zip(hidden.split(chunk), uniform.split(chunk), strict=True):
            logits = network.logits(states).to(device).double()
            if not logits.amax(-1).isfinite().all():
                raise UserError(
                    "The model's logits are not finite: its training diverged. Use earlier weights."
                )
            candidates.append(draw(logits, numbers, self.temperature, self.top_k, self.top_p))
            scores.append(self.order.scores(logits, candidates[-1]))
        ends = np.cumsum([len(query.uniform) for query in queries])[:-1]
        by_row = (np.split(torch.cat(values).cpu().numpy(), ends) for values in (candidates, scores))
        return list(zip(*by_row, strict=True))
