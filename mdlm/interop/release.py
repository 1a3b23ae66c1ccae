"""Exports a model: weights in a chosen precision and layout, config, tokenizer and a card."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from mdlm.checkpoint import tensors
from mdlm.checkpoint.checksums import checksum, finish_replacing, read_checksums, replacing
from mdlm.checkpoint.loading import merged_weights
from mdlm.checkpoint.model import ModelConfig, check_weights, read_tokenizer, write_weights
from mdlm.core.outputs import writing
from mdlm.data.cache import cache_path
from mdlm.data.template import PLAIN_TEMPLATE
from mdlm.errors import UserError
from mdlm.interop import peft
from mdlm.interop.base import bases_of
from mdlm.interop.card import CARD, RECORD, History, model_card, public_name, public_place
from mdlm.interop.layouts import FamilyLayout, Layout, choose_layout
from mdlm.interop.locate import locate

log = logging.getLogger(__name__)


def export_model(
    checkpoint: str, output: Path, dtype: str, layout: str, merge: bool, base: str | None
) -> None:
    """Do the work of `mdlm export`, and say what a user must know of the result."""
    _check_output(output)  # before a download or a conversion
    source = locate(checkpoint)
    config = ModelConfig.read(source)
    if config.adapter is None and (base or not merge):
        raise UserError(
            f"merge= and base= are for a run with an adapter, and {checkpoint} has none. Drop them."
        )
    bases = bases_of(source, base)
    named = [
        source,
        *bases,
        *(Path(name) for name in (checkpoint, base, config.base and config.base.name) if name),
    ]
    if output.resolve() in [folder.resolve() for folder in named]:
        raise UserError(f"output={output} is the model that is being exported. Name another folder.")
    # An adapter is for the model that its run named, so over an import it takes that model's tensor names.
    is_over_import = not merge and config.original is not None and bases[-1].is_relative_to(cache_path())
    chosen = choose_layout(config, layout == "original" or (layout == "auto" and is_over_import))
    if merge and isinstance(chosen, FamilyLayout):
        chosen.check_runs()
    if chosen.obstacle and not merge:
        raise UserError(
            f"peft needs code for transformers, which does not know {chosen.obstacle}. Set merge=true."
        )
    write_release(source, output, getattr(torch, dtype), layout=chosen, bases=bases if merge else ())

    if planned := History.read(output).planned_steps:
        log.warning(
            f"This model is unfinished: its weights are from step {config.step:,} of {planned:,}. Its card says so."
        )
    if chosen.obstacle:
        log.warning(
            f"The code for transformers does not know {chosen.obstacle}, so this export loads only in mdlm."
        )
    megabytes = sum(file.stat().st_size for file in tensors.weight_files(output)) / 1e6
    log.info(
        f"Wrote {source} to {output}: {megabytes:,.1f} MB in {dtype}. Read its {CARD} before you publish it."
    )


def write_release(
    source: Path,
    output: Path,
    dtype: torch.dtype,
    file_bytes: int = 2**31,
    layout: Layout | None = None,
    bases: Sequence[Path] = (),
) -> None:
    """Export the model in `source`. An adapter is merged into its `bases`, or without them written alone.

    A failure leaves `output` as it was.
    """
    config = ModelConfig.read(source)
    layout = layout or choose_layout(config, original=False)
    check_weights(source)
    weights = _rounded(merged_weights([*bases, source]), dtype, source)
    dtype_name = str(dtype).removeprefix("torch.")
    is_new = not output.exists()
    try:
        with writing(output, "output"), replacing(output) as draft:
            history = History.of(source, config.step)
            if config.chat is not None:
                history = replace(history, chat=config.chat)
            if tokenizer := read_tokenizer(source):
                tokenizer.name = public_place(tokenizer.name)
                if history.chat and not tokenizer.chat_template:  # the one that it was trained with
                    tokenizer.chat_template = PLAIN_TEMPLATE
                tokenizer.save(draft, config.mask_id)
            if config.adapter and config.base and not bases:
                peft.write_adapter(
                    draft, dict(weights), config.adapter, layout, public_name(config.base.name)
                )
            else:
                write_weights(draft, layout.renamed(weights), file_bytes)
                layout.write_config(draft, tokenizer, dtype_name)
                config = layout.config
            parameters = sum(math.prod(shape) for shape, _ in tensors.stored(draft).values())
            card = model_card(
                config, history, parameters, dtype_name, None if layout.obstacle else layout.name
            )
            (draft / CARD).write_text(card, encoding="utf-8")
            replace(history, card=checksum(draft / CARD)).write(draft)
    finally:
        if is_new:
            with suppress(OSError):  # it is empty only after a failure
                output.rmdir()


def _check_output(output: Path) -> None:
    """Refuse a folder unless it is new, empty, or an earlier export whose files are as they were written."""
    finish_replacing(output)
    if not (output / RECORD).exists() and (found := next(output.glob("[!.]*"), None)):
        raise UserError(
            f"output={output} holds {found.name}, and is not an earlier export. Name a new or empty folder."
        )
    for name, written in read_checksums(output).items():
        if (output / name).is_file() and checksum(output / name) != written:
            raise UserError(
                f"{output / name} has been edited, and would be lost. Move it, or name another output."
            )


def _rounded(
    weights: Iterable[tuple[str, Tensor]], dtype: torch.dtype, source: Path
) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in weights:
        if not tensor.isfinite().all():
            raise UserError(f"{name} in {source} is not finite: its training diverged. Use earlier weights.")
        rounded = tensor.to(dtype) if tensor.is_floating_point() else tensor
        if not rounded.isfinite().all():
            raise UserError(
                f"{name} holds values too large for {dtype}. Set dtype=bfloat16 or dtype=float32."
            )
        yield name, rounded
