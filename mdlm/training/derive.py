"""Replaces each `auto` of a config by a value that suits the corpus and all that the user has set."""

import copy
import math
import pkgutil
from typing import Any

from mdlm.checkpoint.model import ModelConfig, meta_model
from mdlm.config.command import Config
from mdlm.config.instantiate import instantiate, validated, with_defaults
from mdlm.config.overrides import AUTO
from mdlm.data import Corpus, SequenceStream
from mdlm.data.bpe import BPE
from mdlm.data.chat_source import SHORT_EOS_PADDING, ChatSource
from mdlm.data.prompt_source import PROMPTS, PromptSource
from mdlm.errors import Count, Positive, UserError
from mdlm.optim import MuonAdamW
from mdlm.training import scaling

LENGTH_KEYS = ("steps", "tokens", "epochs")


def derive(config: Config, corpus: Corpus, start: ModelConfig | None) -> Config:
    """Return `config` with no `auto` left in what is learned. `start` describes the weights that it starts from."""
    context = start.context if start else None
    config = copy.deepcopy(config)
    model = config["model"]
    trainer = config["trainer"]
    _check_inputs(config)
    is_model_given = model.get("dim") != AUTO
    corpus_tokens = sum(source.tokens for name, source in corpus.sources.items() if corpus.weights[name])
    corpus_tokens = max(corpus_tokens, 1)

    if not is_model_given:
        model["dim"] = _fitted_to_heads(_width_for_run(config, corpus_tokens), model)
    _fill_architecture(model)
    width, parameters = _measure(model, corpus)

    run_tokens = _run_tokens(config, corpus_tokens, parameters if is_model_given else None)
    if trainer["seq_len"] is None or (trainer["seq_len"] == AUTO and corpus.vocabulary.image):
        trainer["seq_len"] = corpus.default_seq_len()
    _fill(trainer, "seq_len", min(_seq_len(corpus, width, context), _position_table(model) or math.inf))
    repeats = 1
    if isinstance(prompts := corpus.sources.get(PROMPTS), PromptSource):
        repeats = prompts.repeats
        _fill(config["task"], "length", prompts.length)
        if isinstance(corpus.validation, PromptSource) and corpus.validation.length:
            corpus.validation.check_fits(trainer["seq_len"])
    _fill(trainer, "batch_size", repeats * scaling.batch_size_for(run_tokens, trainer["seq_len"]))
    if all(trainer[key] is None for key in LENGTH_KEYS):
        trainer["steps"] = max(1, run_tokens // (trainer["batch_size"] * trainer["seq_len"]))

    stream = _stream(config, corpus)
    trainer["steps"] = stream.steps
    _fill(model, "rope_theta", scaling.rope_theta_for(max(length for _, length in stream.shapes())))
    _fill(config["lr_schedule"], "warmup_steps", scaling.warmup_steps_for(stream.steps))
    _choose_embedding_updates(config, corpus)
    if config["optimizer"].get("lr") == AUTO:
        config["optimizer"]["lr"] = _learning_rate(config, width, stream, start)
    return config


def with_placeholders(config: Config) -> Config:
    """Return `config` with some valid value for each `auto`, so that its other keys can be checked without data."""
    config = copy.deepcopy(config)
    _check_inputs(config)
    _fill(config["model"], "dim", _fitted_to_heads(128, config["model"]))
    _fill_architecture(config["model"])
    _fill(config["model"], "rope_theta", 1e4)
    _fill(config["trainer"], "batch_size", 8)
    if config["trainer"]["seq_len"] in (None, AUTO):
        config["trainer"]["seq_len"] = 128
    _fill(config["optimizer"], "lr", 1e-3)
    _fill_known(config["optimizer"], adamw_lr_scale=1.0, spelling_lr_scale=0.0)
    _fill(config["lr_schedule"], "warmup_steps", 0)
    return config


def _fill(group: dict[str, Any], key: str, value: object) -> None:
    if group.get(key) == AUTO:
        group[key] = value


def _check_inputs(config: Config) -> None:
    """Check the type of each value that the rules calculate with."""
    hints: dict[str, dict[str, Any]] = {
        "model": dict.fromkeys(("dim", "layers", "heads", "kv_heads"), Count),
        "trainer": dict.fromkeys(("steps", "tokens", "batch_size", "seq_len"), Count) | {"epochs": Positive},
    }
    for group, keys in hints.items():
        for key, hint in keys.items():
            if config[group].get(key) not in (None, AUTO):
                config[group][key] = validated(config[group][key], hint, f"{group}.{key}")


def _run_tokens(config: Config, corpus_tokens: int, parameters: int | None) -> int:
    """Return the tokens to train on. `parameters` are those of a model whose size the user chose."""
    if given := _given_tokens(config["trainer"], corpus_tokens):
        return given
    if config["init_from"] is not None:
        return min(scaling.token_budget(corpus_tokens), scaling.FINE_TUNING_EPOCHS * corpus_tokens)
    if parameters is not None:
        return min(scaling.TOKENS_PER_PARAMETER * parameters, scaling.MAX_EPOCHS * corpus_tokens)
    return scaling.token_budget(corpus_tokens)


def _seq_len(corpus: Corpus, width: int, context: int | None) -> int:
    """Return a length that suits the width for text, and that holds the longest conversation for chat."""
    if isinstance(prompts := corpus.sources.get(PROMPTS), PromptSource):
        longest = max(each.longest for each in (prompts, corpus.validation) if isinstance(each, PromptSource))
        return longest if prompts.length else min(longest, max(context or 0, 4096))
    for_text = min(scaling.seq_len_for(width), context) if context else scaling.seq_len_for(width)
    chats = [source for source in corpus.sources.values() if isinstance(source, ChatSource)]
    if not chats:
        return for_text
    longest = max(source.longest for source in [*chats, corpus.validation] if isinstance(source, ChatSource))
    for_chat = scaling.seq_len_for_chat(longest + SHORT_EOS_PADDING, context)
    return for_chat if len(chats) == len(corpus.sources) else max(for_text, for_chat)


def _given_tokens(trainer: dict[str, Any], corpus_tokens: int) -> int | None:
    """Return the run's length in tokens, if the user's keys settle it."""
    if trainer["tokens"]:
        return trainer["tokens"]
    if trainer["epochs"]:
        return math.ceil(trainer["epochs"] * corpus_tokens)
    return None


def _width_for_run(config: Config, corpus_tokens: int) -> int:
    trainer = config["trainer"]
    layers = config["model"]["layers"]

    def width_for(run_tokens: int) -> int:
        useful_tokens = min(run_tokens, scaling.MAX_EPOCHS * corpus_tokens)
        return scaling.width_for(
            useful_tokens / scaling.TOKENS_PER_PARAMETER, None if layers == AUTO else layers
        )

    run_tokens = _given_tokens(trainer, corpus_tokens) or scaling.token_budget(corpus_tokens)
    if trainer["steps"]:  # their tokens depend on the batch, which is taken to be the default run's
        seq_len = trainer["seq_len"]
        batch_size = trainer["batch_size"]
        if seq_len in (None, AUTO):
            seq_len = scaling.seq_len_for(width_for(run_tokens))
        if batch_size == AUTO:
            batch_size = scaling.batch_size_for(run_tokens, seq_len)
        run_tokens = trainer["steps"] * batch_size * seq_len
    return width_for(run_tokens)


def _fitted_to_heads(width: int, model: dict[str, Any]) -> int:
    """Round `width` up, so that the heads that the user asked for have an even size."""
    counts = [model.get(key) for key in ("heads", "kv_heads")]
    multiple = 2 * math.lcm(*(count for count in counts if isinstance(count, int)))
    return multiple * math.ceil(width / multiple)


def _fill_architecture(model: dict[str, Any]) -> None:
    if not isinstance(width := model.get("dim"), int):
        return
    _fill(model, "layers", scaling.layers_for(width))
    _fill(model, "heads", scaling.heads_for(width, model.get("kv_heads") or 1))
    _fill(model, "ff_dim", scaling.mlp_width_for(width))
    _fill(model, "embedding_std", scaling.embedding_std_for(width))


def _measure(model: dict[str, Any], corpus: Corpus) -> tuple[int, int]:
    """Return the model's width and the number of parameters in its layers."""
    model = dict(model)
    _fill(model, "rope_theta", 1e4)  # it follows from the sequence length, and changes no shape
    built = meta_model(model, corpus.vocabulary)
    return built.head().shape[1], sum(parameter.numel() for parameter in built.layers.parameters())


def _position_table(model: dict[str, Any]) -> int | None:
    length = model.get("learned_positions") or model.get("max_length")  # the second is an encoder's
    return length if type(length) is int else None  # an image model's is a switch


def _stream(config: Config, corpus: Corpus) -> SequenceStream:
    """Lay out the run. A stored config has its steps beside the tokens or epochs that they came from."""
    trainer = config["trainer"]
    curriculum = instantiate(config["curriculum"], "curriculum")
    shape = {"seed": 0, "batch_size": trainer["batch_size"], "seq_len": trainer["seq_len"]}
    given = {key: trainer[key] for key in LENGTH_KEYS if trainer[key] is not None}
    streams = [SequenceStream(corpus, curriculum, **shape, **{key: value}) for key, value in given.items()]
    if len({stream.steps for stream in streams}) > 1:
        keys = " or ".join(f"trainer.{key}" for key in given)
        raise UserError(f"Set {keys}: one of them, and the other to null.")
    return streams[0]


def _choose_embedding_updates(config: Config, corpus: Corpus) -> None:
    """Most tokens of a new BPE are rare, and learn too slowly from their own gradients at the layers' learning rate."""
    optimizer = config["optimizer"]
    is_new_bpe = config["data"].get("tokenizer") == BPE and config["init_from"] is None
    lr_scale = 1.0
    if is_new_bpe and not _is_muon(optimizer):
        lr_scale = scaling.ADAMW_EMBEDDING_LR_SCALE
    elif is_new_bpe and optimizer.get("scaling") == "match_adamw":
        lr_scale = scaling.MUON_EMBEDDING_LR_SCALE
    spelling_lr_scale = scaling.SPELLING_LR_SCALE if is_new_bpe else 0.0
    _fill_known(optimizer, adamw_lr_scale=lr_scale, spelling_lr_scale=spelling_lr_scale)
    if optimizer.get("spelling_lr_scale") and corpus.tokenizer is None and not config["dry_run"]:
        raise UserError(
            "optimizer.spelling_lr_scale needs each token's text. Add data.tokenizer=, or drop it."
        )


def _fill_known(optimizer: dict[str, Any], **values: float) -> None:
    """An optimiser from elsewhere may be named with AdamW's keys, and does not know these."""
    for key, value in values.items():
        if optimizer.get(key) != AUTO:
            continue
        if key in with_defaults({"_target_": optimizer["_target_"]}, "optimizer"):
            optimizer[key] = value
        else:
            del optimizer[key]


def _is_muon(optimizer: dict[str, Any]) -> bool:
    target = pkgutil.resolve_name(optimizer["_target_"])
    return isinstance(target, type) and issubclass(target, MuonAdamW)


def _learning_rate(config: Config, width: int, stream: SequenceStream, start: ModelConfig | None) -> float:
    optimizer = config["optimizer"]
    is_muon = _is_muon(optimizer)
    if config["init_from"] is None:
        rule = scaling.MUON if is_muon else scaling.ADAMW
        lr = rule(width, stream.tokens(stream.steps) // stream.steps, stream.steps)
    else:
        lr = instantiate(config["task"], "task").fine_tuning_lr(width)
        if start and not start.has_denoised:
            lr *= scaling.ADAPTATION_LR_FACTOR
    if instantiate(config["adapter"], "adapter"):
        lr *= scaling.LORA_LR_FACTOR
    if is_muon and optimizer.get("scaling", "match_adamw") != "match_adamw":
        lr *= 0.2 * math.sqrt(width)  # the same update for a square matrix
    return scaling.two_digits(lr)
