"""Generate text or images with a trained model.

  mdlm sample checkpoint=runs/demo prompt=ROMEO: length=256 output=samples.jsonl
  mdlm sample checkpoint=runs/demo prompt="To be or ___ to be" gap=_
  mdlm sample checkpoint=runs/demo prompt_file=prompts.txt count=4 seed=1 sampler.temperature=0.8
  mdlm sample checkpoint=runs/demo sampler=confidence sampler.pace.steps=64 gif=unmasking.gif
  mdlm sample checkpoint=runs/sft chat=true interactive=true
  mdlm sample checkpoint=runs/digits 'labels=[3,7]' count=4 sampler.guidance=1 output=digits.png
  mdlm sample checkpoint=runs/digits image=digit.png 'erase=[14,0,28,28]' count=8 gif=inpainting.gif

sampler= is default, ancestral, first_hitting, confidence, threshold or remdm.
Add `--cfg job` to list every key. docs/sampling.md and docs/images.md explain them.
"""

import io
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from mdlm.config.command import Config, run
from mdlm.config.instantiate import checked, instantiate
from mdlm.core import console, outputs
from mdlm.core.hub_client import on_disk
from mdlm.errors import Count, Natural, Seed, UserError

if TYPE_CHECKING:
    from mdlm.lm import LanguageModel
    from mdlm.sampling import Canvas, Sampler

log = logging.getLogger("mdlm.sample")

LITERAL = ("checkpoint", "tokenizer", "prompt", "prompt_file", "system", "gap", "output", "gif", "image")
_TEXT_KEYS = ("tokenizer", "prompt", "prompt_file", "interactive", "chat", "gap", "length", "truncate")
_IMAGE_KEYS = ("labels", "image", "erase", "zoom")
_OUTPUT_MARK, _GIF_MARK = b'"prompt_file": ', b"GIF89a"


@dataclass(frozen=True)
class Settings:
    """conf/sample.yaml explains the fields."""

    checkpoint: str
    trust_code: bool
    tokenizer: str | None
    device: str
    precision: Literal["fp32", "bf16"]
    prompt: str | None
    prompt_file: str | None
    interactive: bool
    chat: bool
    system: str | None
    gap: str | None
    length: Count | Literal["auto"] | None
    count: Count
    seed: Seed
    batch_size: Count | None
    output: str | None
    gif: str | None
    watch: bool
    truncate: bool = False
    labels: int | Annotated[list[int], Field(min_length=1)] | Literal["none"] | None = None
    image: str | None = None
    erase: tuple[Natural, Natural, Natural, Natural] | None = None
    zoom: Annotated[int, Field(gt=0, le=32)] = 4

    def __post_init__(self) -> None:
        for key in ("prompt_file", "gap", "image", "output", "gif"):
            if getattr(self, key) == "":  # as an unset shell variable leaves it
                raise UserError(f"{key}= is empty. Give it a value, or drop it.")
        sources = {"prompt": self.prompt, "prompt_file": self.prompt_file, "interactive": self.interactive}
        if len(named := [key for key, value in sources.items() if value]) > 1:
            raise UserError(f"{named[0]}= and {named[1]}= both say where the prompts come from. Drop one.")
        if self.system is not None and not self.chat:
            raise UserError("system= is the first turn of a chat. Add chat=true.")
        if self.chat and self.gap:
            raise UserError("gap= fills in plain text, and chat=true answers it. Drop one.")
        if self.gap and self.length == "auto":
            raise UserError("gap= fills a text of a given length, so length=auto does not apply. Drop one.")
        if not named and (self.chat or self.gap):
            key = "chat=true" if self.chat else "gap="
            raise UserError(f"{key} needs a prompt. Add prompt=, prompt_file= or interactive=true.")
        others = [Path(name).resolve() for name in (self.prompt_file, self.gif) if name]
        if self.output and Path(self.output).resolve() in others:
            raise UserError(f"output={self.output} is also prompt_file= or gif=. Name another file.")
        if self.erase and not self.image:
            raise UserError("erase= is the part of an image to draw anew. Add image=FILE.")
        written = [Path(name).resolve() for name in (self.output, self.gif) if name]
        if self.image and Path(self.image).resolve() in written:
            raise UserError(f"image={self.image} is also output= or gif=. Name another file.")

    def load(self) -> "LanguageModel":
        """The model, unless a key is set that is for the other kind."""
        from mdlm.lm import load

        lm = load(self.checkpoint, self.device, self.trust_code, self.precision, self.tokenizer)
        kind, foreign = ("images", _TEXT_KEYS) if lm.model.vocabulary.image else ("text", _IMAGE_KEYS)
        for key in foreign:
            if (value := getattr(self, key)) is not False and value != getattr(Settings, key, None):
                raise UserError(
                    f"{key}= does not apply: checkpoint={self.checkpoint} is a model of {kind}. Drop it."
                )
        return lm


@dataclass(frozen=True)
class Request:
    """What the settings name, found and checked."""

    settings: Settings
    sampler: "Sampler"
    lm: "LanguageModel"
    output: Path | None
    gif: Path | None
    provenance: dict[str, Any]


class Session:
    """Turns prompts into samples, and shows and saves each batch as it finishes."""

    def __init__(self, request: Request) -> None:
        s, lm = request.settings, request.lm
        self.request, self.settings, self.lm = request, s, lm
        request.sampler.check(lm.network)
        if s.chat and lm.tokenizer is None:
            raise UserError("chat=true needs a tokenizer, and the model has none. Name one with tokenizer=.")
        self.history = [{"role": "system", "content": s.system}] if s.system else []
        self.done = 0

    def respond(self, prompts: Sequence[str]) -> list[str]:
        s, lm = self.settings, self.lm
        templates = [self._template(prompt) for prompt in prompts]
        length = s.length or (0 if s.gap else "auto" if s.chat else None)
        canvases = [
            lm.canvas(templates[number // s.count], length, self.done + number, s.truncate)
            for number in range(len(prompts) * s.count)
        ]
        self.request.sampler.check(lm.network, canvases)
        texts, size = [], s.batch_size or lm.batch_size
        for start in range(0, len(canvases), size):
            batch = canvases[start : start + size]
            self._fill(batch, f"{start} of {len(canvases)} done, " if len(canvases) > size else "")
            for number, canvas in enumerate(batch, start):
                prompt = prompts[number // s.count]
                texts.append(self._text(prompt, canvas))
                self._report(prompt, texts[-1], canvas)
        return texts

    def converse(self) -> None:
        for prompt in _typed_lines():
            try:
                answer = self.respond([prompt])[0]
            except UserError as error:
                console.error(str(error))
            except KeyboardInterrupt:
                console.err.print("stopped", style="dim")
            else:
                self.history += [
                    {"role": "user", "content": prompt},
                    {"role": "assistant", "content": answer},
                ]

    def _template(self, prompt: str) -> Sequence[int | None]:
        lm, gap = self.lm, self.settings.gap
        if self.settings.chat and lm.tokenizer:
            return lm.tokenizer.chat_prompt([*self.history, {"role": "user", "content": prompt}])
        if gap is None:
            return lm.encode(lm.before_word(prompt))
        if gap not in prompt:
            raise UserError(f"The prompt {prompt[:40]!r} has no {gap!r} to fill. Mark a gap, or drop gap=.")
        *parts, last = prompt.split(gap)
        template: list[int | None] = []
        for part in parts:
            template += [*lm.encode(lm.before_word(part), is_start=not template), None]
        return [*template, *lm.encode(last, is_start=False)]

    def _text(self, prompt: str, canvas: "Canvas") -> str:
        lm = self.lm
        if self.settings.gap:
            return lm.decode(canvas.tokens[len(lm.encode("")) :])  # without the start token
        return lm.reply(canvas) if self.settings.chat else lm.continuation(prompt, canvas)

    def _fill(self, batch: Sequence["Canvas"], caption: str) -> None:
        from mdlm.sampling.display import FrameRecorder, live_view
        from mdlm.sampling.gif import GifWriter

        gif = self.request.gif
        film = GifWriter(FrameRecorder(batch[0], self.lm.decode)) if gif and not self.done else None
        watchers = [film.shoot] if film else []
        with ExitStack() as stack:
            if self.settings.watch and console.out.is_terminal:
                watchers.append(
                    stack.enter_context(live_view(FrameRecorder(batch[0], self.lm.decode), caption))
                )
            self.request.sampler.fill(self.lm.network, batch, self.settings.seed, watchers)
        if film and gif:
            with outputs.writing(gif, "gif"):
                film.save(gif)

    def _report(self, prompt: str, text: str, canvas: "Canvas") -> None:
        from rich.text import Text

        from mdlm.evals.generation import entropy
        from mdlm.sampling.display import printable

        generated = canvas.tokens[~canvas.given]
        facts = {"tokens": len(generated), "passes": canvas.passes, "entropy": entropy(generated)}
        lead = "" if self.settings.chat or self.settings.gap else prompt + " " * (self.lm.tokenizer is None)
        console.out.print(Text.assemble((printable(lead), "bold cyan"), printable(text)))
        summary = "── {tokens} tokens, {passes} passes, entropy {entropy:.2f}".format(**facts)
        is_cut = self.settings.chat and self.request.sampler.stop_at_eos and not canvas.has_ended
        console.err.print(f"{summary}; the answer ran out of room" if is_cut else summary, style="dim")
        if output := self.request.output:  # an earlier result lasts until there is a sample to replace it
            record = {
                "prompt": prompt,
                "text": text,
                "index": canvas.index,
                **facts,
                "ended": canvas.has_ended,
                **self.request.provenance,
            }
            with outputs.writing(output, "output"), output.open("a" if self.done else "w") as file:
                file.write(json.dumps(record) + "\n")
        self.done += 1


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # gives `input` line editing and history; Windows lacks it
        import readline  # noqa: F401
    console.err.print("Type a prompt. Ctrl-C stops a sample, and Ctrl-D leaves.", style="dim")
    with suppress(EOFError):
        while True:
            if line := input("> " if console.out.is_terminal else ""):
                yield line
    console.err.print()


def paint(request: Request) -> None:
    """A grid with a column for each label."""
    from rich.live import Live

    from mdlm.sampling import Painter, pictures

    s, output, gif = request.settings, request.output, request.gif
    if s.output and not s.output.lower().endswith(".png"):
        raise UserError(f"output={s.output} would hold a PNG. Give it that suffix; gif= saves the unmasking.")
    painter = Painter(request.lm.network, request.sampler, s.batch_size)
    format = painter.format
    given = pictures.read_given(s.image, format.height, format.width, s.erase) if s.image else None
    labels: Sequence[int | None] = range(format.classes)
    if s.labels == "none" or (s.labels is None and s.image):
        labels = [None]
    elif s.labels is not None:
        labels = [s.labels] if isinstance(s.labels, int) else s.labels
    with Live(console=console.out, auto_refresh=False, transient=True) as live:

        def show(images: Any) -> None:
            live.update(pictures.as_text(images, console.out.width), refresh=True)

        watch = show if s.watch and console.out.is_terminal else None
        drawn = painter.paint([*labels] * s.count, s.seed, given, watch)
    columns = len(labels) if len(labels) > 1 else min(s.count, 10)
    if output:
        with outputs.writing(output, "output"):
            pictures.save_png(output, pictures.tiled(drawn.images, columns), s.zoom, request.provenance)
    if gif:
        with outputs.writing(gif, "gif"):
            pictures.save_gif(gif, drawn.images, drawn.revealed_at, columns, s.zoom)
    console.out.print(pictures.as_text(drawn.images[:columns] if output else drawn.images, console.out.width))
    saved = f"saved in {output}" if output else "output=FILE.png saves them"
    console.err.print(
        f"── {len(drawn.images)} drawn in {drawn.revealed_at.max()} passes; {saved}", style="dim"
    )


def main(config: Config) -> None:
    from mdlm.data.records import read_prompts

    # The quickest checks come first: the sampler waits for torch, and the model for its weights.
    s = Settings(**checked(Settings, {key: value for key, value in config.items() if key != "sampler"}))
    on_disk(s.checkpoint)
    prompts = read_prompts(s.prompt_file) if s.prompt_file else [s.prompt or ""]
    output, gif = outputs.claim(s.output, "output", _OUTPUT_MARK), outputs.claim(s.gif, "gif", _GIF_MARK)
    sampler, lm = instantiate(config["sampler"], "sampler"), s.load()
    request = Request(s, sampler, lm, output, gif, outputs.provenance(config, **lm.origin))
    if lm.model.vocabulary.image:
        paint(request)
    elif s.interactive:
        Session(request).converse()
    else:
        Session(request).respond(prompts)


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):  # a sample may hold characters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    run("sample", main, __doc__, LITERAL)
