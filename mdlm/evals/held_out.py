"""The NELBO of a trained model over every token of some data."""

import logging
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.progress import track

from mdlm.config.instantiate import checked, instantiate
from mdlm.core import console
from mdlm.data import Corpus, Images, Source
from mdlm.data.chat_source import ChatSource
from mdlm.errors import UserError
from mdlm.evals.bound import TOKENS, Bound

if TYPE_CHECKING:
    from mdlm.lm import LanguageModel

log = logging.getLogger(__name__)


def open_corpus(node: dict[str, Any], lm: "LanguageModel") -> Corpus:
    """Open all that the config group `data` names as validation data, in the model's own ids."""
    if image := lm.model.vocabulary.image:
        return Images(**checked(Images, {"path": node.get("path")}, "data")).open_whole(image)
    known = {"vocab_size": lm.vocab_size, "mask_id": lm.mask_id}
    data = instantiate(node | {key: known[key] for key in known if key in node and node[key] is None}, "data")
    if isinstance(data, Images):
        raise UserError("data= names images, and this is a model of text. Name text in data.path instead.")
    corpus = data.open_whole(inherited=lm.tokenizer)
    tokenizer = corpus.tokenizer
    has_other_ids = lm.tokenizer and tokenizer and not lm.tokenizer.same_ids(tokenizer)
    if has_other_ids or corpus.vocabulary != lm.model.vocabulary:
        raise UserError(
            f"data.path={node.get('path')} is not in the model's tokens. Give it as text, or prepare it "
            "with the model's tokenizer, and leave data.vocab_size and data.mask_id out."
        )
    if not lm.tokenizer and tokenizer and tokenizer.name == "bytes" and tokenizer.vocab_size != lm.vocab_size:
        raise UserError(
            "The model was trained on bare token shards, so it cannot read text. Name their tokenizer with "
            "data.tokenizer=, or give token shards as data.path."
        )
    return corpus


def choose_seq_len(source: Source, lm: "LanguageModel", asked: int | None) -> int:
    """Return the length that was asked for, or else the trained one, raised to hold every conversation."""
    if asked and asked > lm.context:
        raise UserError(f"seq_len={asked} is more than the model's context. Set it to {lm.context} or less.")
    chats = [part for part in getattr(source, "parts", [source]) if isinstance(part, ChatSource)]
    longest = max((chat.longest for chat in chats), default=0)
    if asked and longest > asked:
        log.warning(f"At seq_len={asked}, {chats[0].remark(asked)}.")
    if not asked and longest > lm.context:
        raise UserError(
            f"A conversation of data.path has {longest:,} tokens, and the model's context is {lm.context:,}. "
            f"Remove the long ones, or score what fits with seq_len={lm.context}."
        )
    return asked or max(longest, lm.trained_length)


def measure_nelbo(source: Source, lm: "LanguageModel", seq_len: int, draws: int, seed: int) -> dict[str, Any]:
    """Return the NELBO and the figures that follow from it. Every token counts once, the last ones too."""
    estimator = lm.estimator(draws, seed)
    count = source.count(seq_len)
    tallies = []
    for start in progress(range(0, count, lm.batch_size), "NELBO"):
        indices = np.arange(start, min(start + lm.batch_size, count))
        tallies.append(estimator.tally(source.ordered(indices, seq_len), indices, lm.batch_size))
    if not any(tally[:, TOKENS].any() for tally in tallies):
        raise UserError("data.path holds no token to score. Name a file with text in it.")
    bound = Bound.of(np.concatenate(tallies), estimator.draws)
    if not math.isfinite(bound.nelbo):
        raise UserError(f"The NELBO is {bound.nelbo}: training diverged. Use earlier weights.")
    result = {
        "nelbo": bound.nelbo,
        "nelbo_stderr": bound.stderr,
        "perplexity": math.exp(min(bound.nelbo, 700)),  # a float ends at exp(709)
        "bits_per_byte": bound.bits_per_byte,
        "tokens": bound.tokens,
    }
    if lm.model.vocabulary.image:
        result["bits_per_pixel"] = bound.nelbo / math.log(2)
    if bound.nelbo_with_tail is not None:
        result |= {"nelbo_with_tail": bound.nelbo_with_tail, "nelbo_without_tail": bound.nelbo}
    return result


def progress(steps: range, description: str) -> Iterable[int]:
    if not console.out.is_terminal:
        return steps
    return track(steps, description, console=console.out, transient=True)
