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
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from mdlm.config.command import Config, run
from mdlm.config.instantiate import checked, instantiate
from mdlm.core import outputs
from mdlm.core.hub_client import on_disk
from mdlm.errors import Count, Natural, Seed, UserError

LITERAL = ("checkpoint", "tokenizer", "prompt", "prompt_file", "system", "gap", "output", "gif", "image")
# The keys that only one kind of model reads, with the values that leave them unset.
_TEXT_KEYS = {
    **dict.fromkeys(["tokenizer", "prompt", "prompt_file", "gap", "length"], None),
    **dict.fromkeys(["interactive", "chat", "truncate"], False),
}
_IMAGE_KEYS = {"labels": None, "image": None, "erase": None, "zoom": 4}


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
    labels: int | Annotated[list[int], Field(min_length=1)] | Literal["none"] | None
    image: str | None
    erase: tuple[Natural, Natural, Natural, Natural] | None
    zoom: Annotated[int, Field(gt=0, le=32)]
    length: Count | Literal["auto"] | None
    count: Count
    seed: Seed
    batch_size: Count | None
    output: str | None
    gif: str | None
    watch: bool
    truncate: bool = False  # the records that release 0.1.0 saved lack these two
    attention: Count | Literal["full"] | None = None

    def __post_init__(self) -> None:
        files = [key for key in ("prompt_file", "image", "output", "gif") if getattr(self, key) is not None]
        for key in [*files, "gap"]:
            if getattr(self, key) == "":  # as an unset shell variable leaves it
                raise UserError(f"{key}= is empty. Give it a value, or drop it.")
        paths: dict[Path, str] = {}
        for key in files:
            first = paths.setdefault(Path(getattr(self, key)).resolve(), key)
            if first != key:
                raise UserError(f"{first}={getattr(self, first)} is also {key}=. Name another file.")
        sources = [key for key in ("prompt", "prompt_file", "interactive") if getattr(self, key)]
        if len(sources) > 1:
            raise UserError(f"{sources[0]}= and {sources[1]}= both say where prompts come from. Drop one.")
        if self.system is not None and not self.chat:
            raise UserError("system= is the first turn of a chat. Add chat=true.")
        if self.chat and self.gap:
            raise UserError("gap= fills in plain text, and chat=true answers it. Drop one.")
        if self.gap and self.length == "auto":
            raise UserError("gap= fills a text of a given length, so length=auto does not apply. Drop one.")
        if not sources and (self.chat or self.gap):
            key = "chat=true" if self.chat else "gap="
            raise UserError(f"{key} needs a prompt. Add prompt=, prompt_file= or interactive=true.")
        if self.erase and not self.image:
            raise UserError("erase= is the part of an image to draw anew. Add image=FILE.")

    def check_kind(self, kind: Literal["text", "images"]) -> None:
        """Refuse a key that is for the other kind of model."""
        for key, unset in (_IMAGE_KEYS if kind == "text" else _TEXT_KEYS).items():
            if getattr(self, key) != unset:
                raise UserError(f"{key}= does not apply: the checkpoint is a model of {kind}. Drop it.")

    def labels_among(self, classes: int) -> list[int | None]:
        """Return the labels to draw, with None for the null label."""
        if self.labels == "none" or (self.labels is None and self.image):
            return [None]
        if self.labels is None:
            return list(range(classes))
        return [self.labels] if isinstance(self.labels, int) else list(self.labels)


def main(config: Config) -> None:
    settings = Settings(**checked(Settings, {key: config[key] for key in config if key != "sampler"}))
    on_disk(settings.checkpoint)
    prompts = [settings.prompt or ""]
    if settings.prompt_file:
        from mdlm.data.records import read_prompts

        prompts = read_prompts(settings.prompt_file)
    output = outputs.claim(settings.output, "output", mark=b'"prompt_file": ')
    gif = outputs.claim(settings.gif, "gif", mark=b"GIF89a")

    # These import torch, which --help and a refused command need not wait for.
    from mdlm.lm import load
    from mdlm.sampling.session import Session

    sampler = instantiate(config["sampler"], "sampler")
    lm = load(
        settings.checkpoint,
        settings.device,
        settings.trust_code,
        settings.precision,
        settings.tokenizer,
        settings.attention,
    )
    settings.check_kind("images" if lm.model.vocabulary.image else "text")
    sampler.check(lm.network)
    if settings.chat:
        lm.chat_tokenizer()  # refuses a model that cannot chat before anything is typed
    session = Session(settings, lm, sampler, output, gif, outputs.provenance(config, **lm.origin))
    if lm.model.vocabulary.image:
        session.paint()
    elif settings.interactive:
        session.converse()
    else:
        session.respond(prompts)


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):  # a sample may hold characters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    run("sample", main, __doc__, LITERAL)
