"""The work of `mdlm sample`: draw samples, show them as they are unmasked, and save them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.live import Live
from rich.text import Text

from mdlm.core import console, outputs
from mdlm.errors import UserError
from mdlm.sampling import pictures
from mdlm.sampling.canvas import Canvas, entropy
from mdlm.sampling.display import live_view, printable, save_text_gif
from mdlm.sampling.painter import Painter
from mdlm.sampling.sampler import Sampler

if TYPE_CHECKING:
    from mdlm.lm import LanguageModel
    from mdlm.sample import Settings


@dataclass
class Session:
    settings: "Settings"
    lm: "LanguageModel"
    sampler: Sampler
    output: Path | None
    gif: Path | None
    provenance: dict[str, Any]
    history: list[dict[str, str]] = field(default_factory=list)  # of an interactive chat
    done: int = 0  # samples so far

    def respond(self, prompts: Sequence[str]) -> list[str]:
        """Draw `count` samples for each prompt, and show and save each batch as it finishes."""
        settings = self.settings
        prompts = [prompt for prompt in prompts for _ in range(settings.count)]
        canvases = [self._canvas(prompt, index) for index, prompt in enumerate(prompts, self.done)]
        self.sampler.check(self.lm.network, canvases)
        size = settings.batch_size or self.lm.batch_size
        texts = []
        for start in range(0, len(canvases), size):
            batch = canvases[start : start + size]
            self._fill(batch, f"{start} of {len(canvases)} done, " if len(canvases) > size else "")
            for prompt, canvas in zip(prompts[start : start + size], batch, strict=True):
                texts.append(self._text(prompt, canvas))
                self._report(prompt, texts[-1], canvas)
        return texts

    def converse(self) -> None:
        """Respond to each line that is typed. A bad line or Ctrl-C ends only its own sample."""
        for prompt in _typed_lines():
            try:
                answer = self.respond([prompt])[0]
            except UserError as error:
                console.error(str(error))
            except KeyboardInterrupt:
                console.err.print("stopped", style="dim")
            else:
                self.history.append({"role": "user", "content": prompt})
                self.history.append({"role": "assistant", "content": answer})

    def paint(self) -> None:
        """Draw a grid of images, with a column for each label."""
        settings = self.settings
        if settings.output and not settings.output.lower().endswith(".png"):
            raise UserError(f"output={settings.output} would hold a PNG. Give it that suffix, or use gif=.")
        painter = Painter(self.lm.network, self.sampler, settings.batch_size)
        given = None
        if settings.image:
            given = pictures.read_given(settings.image, painter.format, settings.erase)
        labels = settings.labels_among(painter.format.classes)

        def show(images: np.ndarray) -> None:
            live.update(pictures.as_text(images, console.out.width), refresh=True)

        watch = show if settings.watch and console.out.is_terminal else None
        with Live(console=console.out, auto_refresh=False, transient=True) as live:
            drawn = painter.paint(labels * settings.count, settings.seed, given, watch)

        columns = len(labels) if len(labels) > 1 else min(settings.count, 10)
        if self.output:
            with outputs.writing(self.output, "output"):
                pictures.save_png(self.output, drawn.images, columns, settings.zoom, self.provenance)
        if self.gif:
            with outputs.writing(self.gif, "gif"):
                pictures.save_gif(self.gif, drawn.images, drawn.revealed_at, columns, settings.zoom)
        shown = drawn.images[:columns] if self.output else drawn.images
        console.out.print(pictures.as_text(shown, console.out.width))
        saved = f"saved in {self.output}" if self.output else "output=FILE.png saves them"
        summary = f"── {len(drawn.images)} drawn in {drawn.revealed_at.max()} passes; {saved}"
        console.err.print(summary, style="dim")

    def _canvas(self, prompt: str, index: int) -> Canvas:
        settings = self.settings
        if settings.chat:
            system = [{"role": "system", "content": settings.system}] if settings.system else []
            messages = [*system, *self.history, {"role": "user", "content": prompt}]
            return self.lm.chat_canvas(messages, settings.length, index, settings.truncate)
        if settings.gap:
            template = self.lm.encode_gaps(prompt, settings.gap)
            return self.lm.canvas(template, settings.length or 0, index, settings.truncate)
        return self.lm.canvas(self.lm.encode_prompt(prompt), settings.length, index, settings.truncate)

    def _text(self, prompt: str, canvas: Canvas) -> str:
        if self.settings.gap:
            return self.lm.decode(canvas.tokens[len(self.lm.encode("")) :])  # without the start token
        return self.lm.reply(canvas) if self.settings.chat else self.lm.continuation(prompt, canvas)

    def _fill(self, batch: Sequence[Canvas], caption: str) -> None:
        is_watched = self.settings.watch and console.out.is_terminal
        with live_view(batch[0], self.lm.decode, caption) if is_watched else nullcontext() as show:
            self.sampler.fill(self.lm.network, batch, self.settings.seed, [show] if show else [])
        if self.gif and not self.done:
            with outputs.writing(self.gif, "gif"):
                save_text_gif(self.gif, batch[0], self.lm.decode)

    def _report(self, prompt: str, text: str, canvas: Canvas) -> None:
        lead = prompt if self.lm.tokenizer else f"{prompt} "
        if self.settings.chat or self.settings.gap:
            lead = ""
        console.out.print(Text.assemble((printable(lead), "bold cyan"), printable(text)))
        generated = canvas.tokens[~canvas.given]
        facts = {"tokens": len(generated), "passes": canvas.passes, "entropy": entropy(generated)}
        summary = "── {tokens} tokens, {passes} passes, entropy {entropy:.2f}".format(**facts)
        if self.settings.chat and self.sampler.stop_at_eos and not canvas.has_ended:
            summary += "; the answer ran out of room"
        console.err.print(summary, style="dim")
        if self.output:  # an earlier result lasts until there is a sample to replace it
            record = {
                "prompt": prompt,
                "text": text,
                "index": canvas.index,
                **facts,
                "ended": canvas.has_ended,
            }
            with outputs.writing(self.output, "output"), self.output.open("a" if self.done else "w") as file:
                file.write(json.dumps(record | self.provenance) + "\n")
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
