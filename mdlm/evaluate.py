"""Measure a trained model: the bound over every token of a file and, if asked, the quality of its samples.

  mdlm evaluate checkpoint=runs/demo data.path=held_out.txt output=result.json
  mdlm evaluate checkpoint=runs/demo data.path=held_out.txt samples=64 sampler=ancestral sampler.pace.steps=32
  mdlm evaluate checkpoint=runs/demo data.path=held_out.txt samples=64 judge=openai-community/gpt2-large
  mdlm evaluate checkpoint=runs/digits data.path=hf://datasets/ylecun/mnist

For lm-evaluation-harness, see `python -m mdlm.harness --help`.
Add `--cfg job` to list every key. docs/evaluation.md explains them.
"""

import json
import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from mdlm.config.command import Config, job, run
from mdlm.config.instantiate import checked, instantiate
from mdlm.config.mistakes import refuse_idle
from mdlm.core import console, outputs
from mdlm.core.hub_client import on_disk
from mdlm.errors import Count, Natural, Seed, UserError

if TYPE_CHECKING:
    import numpy as np

    from mdlm.core.pixels import ImageFormat
    from mdlm.data import Corpus, Source
    from mdlm.evals.generation import Judge
    from mdlm.lm import LanguageModel
    from mdlm.sampling import Sampler

log = logging.getLogger("mdlm.evaluate")

_DATA_TEXT = ("path", "tokenizer", "stage_dir", "separator", "text_field", "config", "split", "val_split")
LITERAL = ("checkpoint", "judge", "output", *(f"data.{key}" for key in _DATA_TEXT))
_OF_TRAINING = [
    f"data.{key}"
    for key in ("val_fraction", "val_split", "allow_overlap", "weights", "random_shift", "label_dropout")
]


@dataclass(frozen=True)
class Settings:
    """conf/evaluate.yaml explains the fields."""

    checkpoint: str
    trust_code: bool
    device: str
    precision: Literal["fp32", "bf16"]
    seed: Seed
    batch_size: Count | None
    output: str | None
    draws: Count
    seq_len: Count | None
    samples: Natural
    length: Count | None
    judge: str

    def __post_init__(self) -> None:
        if self.length and not self.samples:
            raise UserError(
                "length= is that of samples. Add samples=, or set the bound's rows with seq_len=."
            )


def main(config: Config, typed: Sequence[str] = ()) -> dict[str, Any]:
    # The quickest checks come first: the sampler waits for torch, and the model for its weights.
    s = Settings(**checked(Settings, {key: config[key] for key in config if key not in ("data", "sampler")}))
    refuse_idle(typed, _OF_TRAINING, "evaluate scores all of data.path, and trains on nothing")
    if not s.samples:
        refuse_idle(typed, ["sampler", "judge"], "without samples=, none are drawn")
    on_disk(s.checkpoint)
    _check_path(config["data"])
    output = outputs.claim(s.output, "output", mark=b'"nelbo_stderr": ')
    sampler = instantiate(config["sampler"], "sampler")

    from mdlm.evals.generation import Judge
    from mdlm.evals.held_out import passages
    from mdlm.lm import load

    lm = load(s.checkpoint, s.device, s.trust_code, s.precision, config["data"].get("tokenizer"))
    lm.batch_size, seq_len = s.batch_size or lm.batch_size, s.seq_len or lm.trained_length
    if seq_len > lm.context:
        raise UserError(
            f"seq_len={seq_len} is more than the model's context. Set it to {lm.context} or less."
        )
    image = lm.model.vocabulary.image
    if image and (s.samples or seq_len != image.length):
        raise UserError("samples= and seq_len= are for text, and this is a model of images. Drop them.")
    if image:
        idle = [f"data.{key}" for key in config["data"] if key != "path"]
        refuse_idle(typed, idle, "images are read in the model's own format")
    corpus = _images(config["data"], image) if image else _corpus(config["data"], lm)
    lm.tokenizer = lm.tokenizer or corpus.tokenizer  # prepared shards bring their own
    seq_len = _fitting_chat(corpus.validation, seq_len, lm.context, may_cut=bool(s.seq_len))
    length = (s.length or lm.trained_length) if s.samples else None
    if length:
        if lm.tokenizer is None:
            raise UserError(
                "samples= are judged as text, and the model has no tokenizer. Add data.tokenizer=."
            )
        sampler.check(lm.network)
        real = passages(corpus.validation, length, s.samples, lm.mask_id)
        judge = Judge(s.judge, lm.network.device)

    result = _bound(s, lm, corpus.validation, seq_len)
    if length:
        result |= _generation(s, lm, sampler, judge, real)
    result |= outputs.provenance({**config, "seq_len": seq_len, "length": length}, **lm.origin)
    if output:
        with outputs.writing(output, "output"):
            output.write_text(json.dumps(result, indent=2) + "\n")
    return result


def _fitting_chat(source: "Source", seq_len: int, context: int, may_cut: bool) -> int:
    """Return a sequence length at which every answer is scored whole, unless the user has named a shorter one."""
    from mdlm.data.chat_source import ChatSource

    chats = [part for part in getattr(source, "parts", [source]) if isinstance(part, ChatSource)]
    longest = max((chat.longest for chat in chats), default=0)
    if longest <= seq_len:
        return seq_len
    if may_cut:
        log.warning(f"At seq_len={seq_len}, {chats[0].remark(seq_len)}.")
        return seq_len
    if longest > context:
        raise UserError(
            f"A conversation of data.path has {longest:,} tokens, and the model's context is {context:,}. "
            f"Remove the long ones, or score what fits with seq_len={context}."
        )
    return longest


def _bound(s: Settings, lm: "LanguageModel", source: "Source", seq_len: int) -> dict[str, Any]:
    from mdlm.evals.held_out import bound_of

    estimator = lm.estimator(s.draws, s.seed)
    bound = bound_of(source, estimator, seq_len, lm.batch_size, lambda steps: _track(steps, "bound"))
    if not math.isfinite(bound.nelbo):
        raise UserError(f"checkpoint={s.checkpoint} scores {bound.nelbo}: it diverged. Use earlier weights.")
    result: dict[str, Any] = {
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
    for name, value in result.items():
        console.out.print(f"{name:20}{_shown(value)}")
    return result


def _generation(
    s: Settings, lm: "LanguageModel", sampler: "Sampler", judge: "Judge", real: "list[np.ndarray]"
) -> dict[str, Any]:
    """The quality of samples beside that of the `real` passages, whose length they take."""
    from mdlm.evals.generation import quality

    canvases, result = [lm.canvas([], len(real[0]), index) for index in range(s.samples)], {}
    for start in _track(range(0, s.samples, lm.batch_size), "samples"):
        sampler.fill(lm.network, canvases[start : start + lm.batch_size], s.seed)
    for name, rows in (("generated", [canvas.tokens for canvas in canvases]), ("real", real)):
        result[name] = quality(judge, [lm.decode(row) for row in rows], rows)
        console.out.print(f"{name:20}" + "  ".join(f"{k} {_shown(v)}" for k, v in result[name].items()))
    result["generated"]["passes"] = sum(canvas.passes for canvas in canvases) / s.samples
    result["generated"]["texts"] = [lm.text(canvas) for canvas in canvases]
    return result


def _check_path(node: Config) -> None:
    """As far as that can be done without knowing whether the model reads text or images."""
    from mdlm.data.listing import is_pattern, list_local
    from mdlm.data.remote import is_remote

    if (path := node.get("path", "")) is None:
        raise UserError("data.path= is required. Name data that the model was not trained on.")
    if node.get("val_path") is not None:
        raise UserError(
            "evaluate scores all of data.path, and no data.val_path. Name that data in data.path."
        )
    is_local = node.get("_target_") == "mdlm.data.Files" and not is_remote(str(path))
    if is_local and not is_pattern(str(path)) and not Path(str(path)).expanduser().exists():
        list_local(str(path), "data.path")


def _images(node: Config, format: "ImageFormat") -> "Corpus":
    """In the model's own bins and classes, so only the path is read."""
    from mdlm.data import Images

    return Images(**checked(Images, {"path": node.get("path")}, "data")).open_whole(format)


def _corpus(node: Config, lm: "LanguageModel") -> "Corpus":
    """The data in the model's own ids."""
    from mdlm.data import Images

    known = {"vocab_size": lm.vocab_size, "mask_id": lm.mask_id}
    data = instantiate(node | {key: known[key] for key in known if node.get(key, 0) is None}, "data")
    if isinstance(data, Images):
        raise UserError(
            "data= names images, and this is a model of text. Drop it, and name text in data.path."
        )
    corpus = data.open_whole(inherited=lm.tokenizer)
    ours, theirs = lm.tokenizer, corpus.tokenizer
    if corpus.vocabulary != lm.model.vocabulary or (ours and theirs and not ours.same_ids(theirs)):
        raise UserError(
            f"data.path={node.get('path')} is not in the model's tokens. Give it as text, or prepare it "
            "with the model's tokenizer, and leave data.vocab_size and data.mask_id out."
        )
    if not ours and theirs and theirs.name == "bytes" and theirs.vocab_size != lm.vocab_size:
        raise UserError(
            "The model was trained on bare token shards, so it cannot read text. Name their tokenizer with "
            "data.tokenizer=, or give token shards as data.path."
        )
    return corpus


def _track(steps: range, description: str) -> Iterable[int]:
    from rich.progress import track

    return (
        track(steps, description, console=console.out, transient=True) if console.out.is_terminal else steps
    )


def _shown(value: float | None) -> str:
    return "n/a" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"


if __name__ == "__main__":
    run("evaluate", lambda config: main(config, job().overrides), __doc__, LITERAL)
