"""A model for others: weights in a chosen precision, config, tokenizer, a card, and code for transformers."""

import dataclasses
import inspect
import math
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mdlm import models
from mdlm.checkpoint import checksums, tensors
from mdlm.checkpoint.model import (
    TRANSFORMER,
    ModelConfig,
    check_weights_are_there,
    meta_model,
    read_tokenizer,
    write_weights,
)
from mdlm.core import outputs
from mdlm.errors import UserError
from mdlm.interop.card import model_card
from mdlm.interop.history import RECORD, History, public_place
from mdlm.vocabulary import Vocabulary

CARD = "README.md"
# What modeling_mdlm.py implements. It is listed here too, since an export must not need transformers.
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
_BYTES_AT_ONCE, _FILE_BYTES = 2**28, 2**31


def write_release(source: Path, output: Path, dtype: torch.dtype) -> None:
    """`source` is a folder that `locate` returned. `output` is new, empty, or an earlier release."""
    if output.resolve() == source.resolve():
        raise UserError(f"output={output} is the model that is being exported. Name another folder.")
    check_output(output)
    config = ModelConfig.read(source)
    check_weights_are_there(source)
    if config.has_own_network:  # a user's class is not imported, so its tensors are copied as they are
        tensors.check_fit(source, dict(meta_model(config.model, config.vocabulary).named_parameters()))
    is_new = not output.exists()
    # Release 0.1.0 kept a checksum of the card alone, so its other files cannot be told from edited ones.
    is_unlisted = (output / RECORD).exists() and not (output / checksums.CHECKSUMS).exists()
    try:
        with (
            outputs.writing(output, "output"),
            checksums.replacing(output, is_unlisted, [RECORD, CARD]) as draft,
        ):
            _write(source, config, draft, dtype)
    finally:
        if is_new:
            with suppress(OSError):  # it is empty only after a failure
                output.rmdir()


def check_output(output: Path) -> None:
    checksums.finish_replacing(output)
    if (output / RECORD).exists():
        if (output / CARD).exists() and checksums.checksum(output / CARD) != History.read(output).card:
            raise UserError(
                f"{output / CARD} has been edited, and would be lost. Move it, or name another output."
            )
    elif output.exists() and (found := [file for file in output.iterdir() if not file.name.startswith(".")]):
        raise UserError(
            f"output={output} holds {found[0].name}, and is not an earlier export. Name a new or empty folder."
        )


def _write(source: Path, config: ModelConfig, folder: Path, dtype: torch.dtype) -> None:
    precision = str(dtype).removeprefix("torch.")
    history, tokenizer = History.of(source, config.step), read_tokenizer(source)
    parameters = sum(math.prod(shape) for shape, _ in tensors.stored(source).values())
    write_weights(folder, _rounded(source, dtype), _FILE_BYTES)
    for_transformers: dict[str, Any] = {}
    if not (obstacle := not_portable(config)):
        known = {key: value for key, value in config.model.items() if key in PORTABLE_OPTIONS}
        config = dataclasses.replace(config, model=known)
        for_transformers = _FOR_TRANSFORMERS | {"dtype": precision}
        for name in _CODE:
            shutil.copyfile(Path(models.__file__).with_name(name), folder / name)
    if tokenizer:
        tokenizer.name = public_place(tokenizer.name)
    config.write(folder, tokenizer, **for_transformers)
    card = model_card(config, history, parameters, precision, portable=not obstacle)
    (folder / CARD).write_text(card, encoding="utf-8")
    dataclasses.replace(history, card=checksums.checksum(folder / CARD)).write(folder)


def _rounded(source: Path, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors.stream(source, _BYTES_AT_ONCE):
        if not tensor.isfinite().all():
            raise UserError(f"{name} in {source} is not finite: its training diverged. Use earlier weights.")
        if not (tensor := tensor.to(dtype) if tensor.is_floating_point() else tensor).isfinite().all():
            raise UserError(
                f"{name} holds values too large for {dtype}. Set dtype=bfloat16 or dtype=float32."
            )
        yield name, tensor


def not_portable(config: ModelConfig) -> str | None:
    """The first class or option that the code for transformers lacks. An option at its default changes nothing."""
    for recipe, known in ((config.model, [TRANSFORMER]), (config.factorization, _PORTABLE_FACTORIZATIONS)):
        if recipe.get("_target_") not in known:
            return str(recipe.get("_target_"))
    if config.vocabulary != Vocabulary(config.vocab_size, config.mask_id):
        return "this kind of vocabulary"
    parameters = inspect.signature(models.Transformer).parameters
    for key, value in config.model.items():
        if key not in PORTABLE_OPTIONS and (key not in parameters or value != parameters[key].default):
            return f"model.{key}={value}"
    return None
