"""Exports a model: weights in a chosen precision, config, tokenizer, a card, and code for transformers."""

import inspect
import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mdlm import models
from mdlm.checkpoint import tensors
from mdlm.checkpoint.checksums import checksum, finish_replacing, read_checksums, replacing
from mdlm.checkpoint.model import TRANSFORMER, ModelConfig, meta_model, read_tokenizer, write_weights
from mdlm.core.outputs import writing
from mdlm.errors import UserError
from mdlm.interop.card import CARD, RECORD, History, model_card, public_place
from mdlm.interop.locate import locate
from mdlm.vocabulary import Vocabulary

log = logging.getLogger(__name__)

# What modeling_mdlm.py implements. Importing it from there would cost an export the import of transformers.
PORTABLE_OPTIONS = """_target_ dim layers heads ff_dim kv_heads head_dim tied_head rope_theta rope_scaling
    learned_positions norm norm_gain norm_bias norm_eps mlp qk_norm qkv_bias out_bias mlp_bias shift
    embedding_std init_scale neighbour_init""".split()  # noqa: SIM905
_PORTABLE_FACTORIZATIONS = [f"mdlm.diffusion.{name}" for name in ("WholeRow", "Blocks", "NextToken")]
_CODE = ("modeling_mdlm.py", "rope.py")
_FOR_TRANSFORMERS = {
    "model_type": "mdlm",
    "architectures": ["MdlmModel"],
    "auto_map": {
        "AutoConfig": "modeling_mdlm.MdlmConfig",
        "AutoModel": "modeling_mdlm.MdlmModel",
        "AutoModelForMaskedLM": "modeling_mdlm.MdlmModel",
    },
}


def export_model(checkpoint: str, output: Path, dtype: str) -> None:
    """Do the work of `mdlm export`, and say what a user must know of the result."""
    _check_output(output)  # before a download or a conversion
    source = locate(checkpoint)
    if output.resolve() == source.resolve():
        raise UserError(f"output={output} is the model that is being exported. Name another folder.")
    write_release(source, output, getattr(torch, dtype))

    config = ModelConfig.read(source)
    if planned := History.read(output).planned_steps:
        log.warning(
            f"This model is unfinished: its weights are from step {config.step:,} of {planned:,}. Its card says so."
        )
    if obstacle := _not_portable(config):
        log.warning(f"The code for transformers does not know {obstacle}, so this export loads only in mdlm.")
    megabytes = sum(file.stat().st_size for file in tensors.weight_files(output)) / 1e6
    log.info(
        f"Wrote {source} to {output}: {megabytes:,.1f} MB in {dtype}. Read its {CARD} before you publish it."
    )


def write_release(source: Path, output: Path, dtype: torch.dtype, file_bytes: int = 2**31) -> None:
    """Export the model in `source`, a folder that `locate` returned. A failure leaves `output` as it was."""
    config = ModelConfig.read(source)
    if config.has_own_network:  # a user's class is not imported, so its tensors are copied as they are
        tensors.check_fit(source, dict(meta_model(config.model, config.vocabulary).named_parameters()))
    is_new = not output.exists()
    try:
        with writing(output, "output"), replacing(output) as draft:
            write_weights(draft, _rounded(source, dtype, file_bytes // 8), file_bytes)
            _write_description(source, config, draft, str(dtype).removeprefix("torch."))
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


def _rounded(source: Path, dtype: torch.dtype, bytes_at_once: int) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors.stream(source, bytes_at_once):
        if not tensor.isfinite().all():
            raise UserError(f"{name} in {source} is not finite: its training diverged. Use earlier weights.")
        rounded = tensor.to(dtype) if tensor.is_floating_point() else tensor
        if not rounded.isfinite().all():
            raise UserError(
                f"{name} holds values too large for {dtype}. Set dtype=bfloat16 or dtype=float32."
            )
        yield name, rounded


def _write_description(source: Path, config: ModelConfig, folder: Path, dtype: str) -> None:
    """Write all of an export but its weights."""
    is_portable = _not_portable(config) is None
    for_transformers: dict[str, Any] = {}
    if is_portable:
        config = replace(
            config, model={key: config.model[key] for key in config.model if key in PORTABLE_OPTIONS}
        )
        for_transformers = _FOR_TRANSFORMERS | {"dtype": dtype}
        for name in _CODE:
            shutil.copyfile(Path(models.__file__).with_name(name), folder / name)
    if tokenizer := read_tokenizer(source):
        tokenizer.name = public_place(tokenizer.name)
    config.write(folder, tokenizer, **for_transformers)

    history = History.of(source, config.step)
    parameters = sum(math.prod(shape) for shape, _ in tensors.stored(source).values())
    (folder / CARD).write_text(model_card(config, history, parameters, dtype, is_portable), encoding="utf-8")
    replace(history, card=checksum(folder / CARD)).write(folder)


def _not_portable(config: ModelConfig) -> str | None:
    """Return the first class or option that the code for transformers lacks. An option at its default is fine."""
    if config.model.get("_target_") != TRANSFORMER:
        return str(config.model.get("_target_"))
    if config.factorization.get("_target_") not in _PORTABLE_FACTORIZATIONS:
        return str(config.factorization.get("_target_"))
    if config.vocabulary != Vocabulary(config.vocab_size, config.mask_id):
        return "this kind of vocabulary"
    parameters = inspect.signature(models.Transformer).parameters
    for key, value in config.model.items():
        if key not in PORTABLE_OPTIONS and (key not in parameters or value != parameters[key].default):
            return f"model.{key}={value}"
    return None
