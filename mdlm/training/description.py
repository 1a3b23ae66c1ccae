"""What checkpoints and trackers are told about a run."""

import copy
import hashlib
import json
import secrets
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mdlm.checkpoint.folders import RUN_ID, STEPS, VALIDATION
from mdlm.checkpoint.model import ModelConfig, recipe_of
from mdlm.checkpoint.saver import Description
from mdlm.config import environment
from mdlm.config.instantiate import with_defaults
from mdlm.core.secrets import scrub
from mdlm.data import Files
from mdlm.data.bpe import BPE
from mdlm.data.prompt_source import PROMPTS, PromptSource
from mdlm.tracking import Run
from mdlm.training.spec import RunSpec
from mdlm.training.stored_run import BPE_KEYS, LEARNING_GROUPS, OBJECTIVE_PARTS, READING_KEYS
from mdlm.training.tasks import GRPO


def describe_for_trackers(spec: RunSpec, folder: Path, run_id: str | None, done_steps: int) -> Run:
    """Only a run that continues from a checkpoint of its own has an id already."""
    stored = environment.for_storage(spec.config)
    tags = stored["tags"] if isinstance(stored["tags"], list) else [stored["tags"]]
    return Run(
        id=run_id or secrets.token_hex(6),
        name=scrub(str(stored["name"] or folder.resolve().name)),
        group=None if stored["group"] is None else str(stored["group"]),
        tags=[str(tag) for tag in tags],
        config=stored,
        folder=folder,
        done_steps=done_steps,
    )


def describe_for_checkpoints(spec: RunSpec, dtype: torch.dtype, run_id: str) -> Description:
    settings = learning_settings(spec, dtype) | {RUN_ID: run_id, VALIDATION: _validation_digest(spec)}
    tokenizer = copy.copy(spec.corpus.tokenizer)
    if tokenizer and tokenizer.name not in ("bytes", BPE):
        tokenizer.name = scrub(tokenizer.name)
    return Description(model_config(spec), tokenizer, settings, spec.stream.boundaries)


def model_config(spec: RunSpec) -> ModelConfig:
    """Return the model's config.json."""
    context = trained_length = max(length for _, length in spec.stream.shapes())
    original = None
    if spec.init_checkpoint:  # a fine-tune on short sequences does not forget the long ones
        stored = ModelConfig.read(spec.init_checkpoint)
        context = max(context, stored.context)
        original = stored.original
        if stored.step or (stored.original and stored.has_denoised):  # else it is an encoder, or causal
            trained_length = max(trained_length, stored.trained_length or stored.context)
    model = environment.for_storage(spec.config)["model"]
    if model["_target_"].startswith("mdlm."):
        # Its sizes are a part of the weights, so they are stored even if they came from the environment.
        model |= {key: value for key, value in spec.config["model"].items() if key != "embedding_from"}
    vocabulary = spec.corpus.vocabulary
    prompts = spec.corpus.sources.get(PROMPTS)
    return ModelConfig(
        model=model,
        factorization=recipe_of(spec.objective.factorization),
        vocab_size=vocabulary.size,
        mask_id=vocabulary.mask_id,
        context=context,
        has_tokenizer=spec.corpus.tokenizer is not None,
        image=vocabulary.image,
        trained_length=trained_length if trained_length < context else None,
        chat=spec.config["task"].get("chat") is True
        or any(each.is_chat for each in spec.corpus.sources.values()),
        completion_length=prompts.length if isinstance(prompts, PromptSource) and prompts.length else None,
        original=original,
        adapter=spec.adapter,
        base=spec.base,
    )


def learning_settings(spec: RunSpec, dtype: torch.dtype) -> dict[str, Any]:
    """Return all that decides what is learned, by dotted key. The data counts by content, not by path."""
    config = spec.config
    hardware = spec.hardware
    objective_parts = [config[part] for part in OBJECTIVE_PARTS]
    settings = {
        f"{group}.{key}": value
        for group in LEARNING_GROUPS
        for key, value in with_defaults(config[group], group).items()
        if value not in objective_parts
    }
    for key in ("batch_size", "seq_len", "grad_clip", "ema_decay"):
        settings[f"trainer.{key}"] = getattr(spec.trainer, key)
    settings["seed"] = spec.run.seed
    settings["init_from"] = spec.run.init_from
    settings["tweaks"] = config.get("tweaks") or {}
    if isinstance(spec.task, GRPO):  # it draws what is learned
        settings["sampler"] = config["sampler"]
    settings["hardware.precision"] = hardware.precision_name(dtype)
    if hardware.precision == "float8":
        settings["hardware.float8.skip"] = hardware.float8.skip
    if config["data"].get("tokenizer") == BPE:
        settings |= {f"data.{key}": config["data"][key] for key in BPE_KEYS}
    if isinstance(spec.data, Files):
        settings |= {f"data.{key}": getattr(spec.data, key) for key in READING_KEYS}
    settings["data"] = f"content {spec.corpus.fingerprint[:16]}, weights {spec.corpus.weights}"
    as_read_back = json.loads(json.dumps(environment.settings_for_storage(settings, config)))
    return as_read_back | {STEPS: spec.stream.steps}


def _validation_digest(spec: RunSpec) -> str:
    """Return a digest of all that makes two values of val/nelbo comparable."""
    source = spec.corpus.validation
    trainer = spec.trainer
    available = source.count(trainer.seq_len)
    count = min(available, max(1, trainer.eval_tokens // trainer.seq_len))
    rows = source.ordered(np.arange(count) * available // max(count, 1), trainer.seq_len)
    estimator = repr((trainer.eval_draws, recipe_of(spec.objective.factorization), rows.tokens.shape))
    digest = hashlib.sha256(rows.tokens.tobytes() + rows.loss_mask.tobytes() + estimator.encode())
    return digest.hexdigest()[:16]
