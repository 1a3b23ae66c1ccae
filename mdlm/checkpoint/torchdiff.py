"""Checkpoints of TorchDiff 0.1.44 and 0.1.74. Only the safetensors file and config.json are ever opened."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic
from safetensors import safe_open

from mdlm.checkpoint.model import ModelConfig, recipe_of, write_weights
from mdlm.checkpoint.torchdiff_files import (
    MAX_CONFIG_BYTES,
    MERGED,
    SIZES,
    VOCAB_SIZE,
    band_in,
    config_of,
    step_in,
    unwrapped,
    usual_tokenizer,
    weights_at,
)
from mdlm.checkpoint.torchdiff_tensors import sizes_of, to_ours
from mdlm.diffusion import Blocks, WholeRow
from mdlm.errors import Count, Natural, Positive, UserError

log = logging.getLogger(__name__)

NETWORK = "mdlm.models.banded.BandedTransformer"


class Settings(pydantic.BaseModel, extra="allow"):
    """The keys of config.json that no tensor's shape tells, with TorchDiff's defaults."""

    rope_theta: Positive = 50_000.0
    rms_eps: Positive = 1e-6
    max_position_embeddings: Count = 4096
    mask_token_id: Natural | None = None
    canvas_size: Natural = 20
    frozen_emb: bool = False
    use_adapters: bool = False

    @staticmethod
    def parse(text: str | bytes, source: object) -> "Settings":
        try:
            return Settings.model_validate(json.loads(text))
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            cause = f"{'.'.join(map(str, problem['loc']))} {problem['msg'].removeprefix('Input ')}".strip()
        except (ValueError, RecursionError) as error:
            cause = str(error)
        raise UserError(f"{source} is not a config.json of TorchDiff's: {cause}. Mend it, or restore it.")

    @staticmethod
    def read(file: Path) -> "Settings":
        try:
            if file.stat().st_size > MAX_CONFIG_BYTES:
                raise UserError(f"{file} is over 1 MiB, so it is no config.json of TorchDiff's. Restore it.")
            return Settings.parse(file.read_bytes(), file)
        except OSError as error:
            raise UserError(f"{file} cannot be read: {error.strerror}. Check the path.") from None

    def check(self, sizes: dict[str, Any], file: Path) -> None:
        stated = self.model_extra or {}
        if wrong := [
            f"{key} is {stated[key]}, not {sizes[ours]}"
            for key, ours in SIZES.items()
            if key in stated and stated[key] not in (sizes[ours], str(sizes[ours]))
        ]:
            raise UserError(
                f"The config.json of {file} does not fit its weights: {'; '.join(wrong)}. "
                "TorchDiff overwrites that file in every run: put the right one there, or move the weights."
            )


class TorchDiff:
    """A weights file, or a folder of them, which gives its latest."""

    def files(self, path: Path) -> Sequence[Path]:
        if not (file := weights_at(path)):
            return []
        return [file, config] if (config := config_of(file)) else [file]

    def convert(self, path: Path, folder: Path) -> None:
        file, *config = self.files(path)
        with safe_open(file, "pt") as opened:
            metadata = opened.metadata() or {}
            theirs = {unwrapped(name): opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
        if MERGED in metadata:
            settings = Settings.parse(metadata[MERGED], file)
        elif config:
            settings = Settings.read(config[0])
        else:
            settings = Settings()
            log.warning(f"{file} has no config.json beside it, so it is taken to have canvases of 20 tokens.")
        if settings.use_adapters or any(name.startswith("adapters.") for name in theirs):
            raise UserError(
                f"{file} has adapters, which only TorchDiff's deep-stack mode uses, and that mode is not "
                "supported. Name a checkpoint that was trained one band at a time."
            )
        weights = to_ours(theirs, str(file))
        vocab_size, sizes = sizes_of(theirs, str(file))
        settings.check(sizes, file)
        mask_id = vocab_size - 1 if settings.mask_token_id is None else settings.mask_token_id
        if mask_id >= vocab_size:
            raise UserError(
                f"The config.json of {file} has mask_token_id {mask_id}, past its vocabulary. Mend it."
            )
        band = None if MERGED in metadata else band_in(file.name)
        model = {
            "_target_": NETWORK,
            **sizes,
            "rope_theta": settings.rope_theta,
            "norm_eps": settings.rms_eps,
            "train_band": band if band is not None and band < sizes["bands"] else "all",
            "embedding_from": None,
            "train_embedding": not settings.frozen_emb,
        }
        factorization = recipe_of(Blocks(settings.canvas_size) if settings.canvas_size else WholeRow())
        tokenizer = usual_tokenizer() if vocab_size == VOCAB_SIZE else None
        step = int(metadata["step"]) if metadata.get("step", "").isdecimal() else step_in(file.name)
        write_weights(folder, weights.items())
        context, has_tokenizer = settings.max_position_embeddings, tokenizer is not None
        ModelConfig(model, factorization, vocab_size, mask_id, context, has_tokenizer, step).write(
            folder, tokenizer
        )


FORMAT = TorchDiff()
