"""Measure a trained model: the NELBO over every token of a file, the quality of its samples, or their reward.

  mdlm evaluate checkpoint=runs/demo data.path=held_out.txt output=result.json
  mdlm evaluate checkpoint=runs/demo data.path=held_out.txt samples=64 sampler=ancestral sampler.pace.steps=32
  mdlm evaluate checkpoint=runs/demo data.path=held_out.txt samples=64 judge=openai-community/gpt2-large
  mdlm evaluate checkpoint=runs/rl data.path=test.jsonl reward=mdlm.rewards.gsm8k output=result.json
  mdlm evaluate checkpoint=runs/digits data.path=hf://datasets/ylecun/mnist

For lm-evaluation-harness, see `python -m mdlm.harness --help`.
Add `--cfg job` to list every key. docs/evaluation.md explains them.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from mdlm.config.command import Config, job, run
from mdlm.config.instantiate import checked, instantiate
from mdlm.config.mistakes import refuse_idle
from mdlm.core import console, outputs
from mdlm.core.hub_client import on_disk
from mdlm.errors import Count, Natural, Seed, UserError

if TYPE_CHECKING:
    from mdlm.lm import LanguageModel
    from mdlm.sampling import Sampler

_DATA_TEXT = ("path", "tokenizer", "stage_dir", "separator", "text_field", "config", "split", "val_split")
_DATA_TRAINING = ("val_fraction", "val_split", "allow_overlap", "weights", "random_shift", "label_dropout")
LITERAL = ("checkpoint", "judge", "output", *(f"data.{key}" for key in _DATA_TEXT))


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
    reward: str | None = None
    chat: bool | Literal["auto"] = "auto"
    attention: Count | Literal["full"] | None = None


def main(config: Config, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Return the result that `output` gets. Keys that `overrides` set to no effect are refused."""
    plain = {key: config[key] for key in config if key not in ("data", "sampler")}
    settings = Settings(**checked(Settings, plain))
    data = config["data"]
    _check(settings, data, overrides)
    output = outputs.claim(settings.output, "output", mark=b'_stderr": ')

    # These import torch, which --help and a refused command need not wait for.
    from mdlm.evals.rewarded import measure_reward
    from mdlm.evals.rollouts import Reward
    from mdlm.lm import load

    reward = Reward(settings.reward, "reward") if settings.reward else None
    sampler = instantiate(config["sampler"], "sampler")
    lm = load(
        settings.checkpoint,
        settings.device,
        settings.trust_code,
        settings.precision,
        data.get("tokenizer"),
        settings.attention,
    )
    lm.batch_size = settings.batch_size or lm.batch_size
    if reward:
        sampler = replace(sampler, stop_at_eos=True)  # a completion ends there anyway
        chat = lm.is_chat_model if settings.chat == "auto" else settings.chat
        files = instantiate(data, "data")
        result = measure_reward(lm, sampler, reward, files, settings.length, chat, settings.seed)
        _print({name: value for name, value in result.items() if name != "completions"})
        used = {"length": result["length"], "chat": chat}
    else:
        result, used = _measure_text(lm, sampler, settings, data, overrides)
    result |= outputs.provenance(config | used, **lm.origin)
    if output:
        with outputs.writing(output, "output"):
            output.write_text(json.dumps(result, indent=2) + "\n")
    return result


def _measure_text(
    lm: "LanguageModel", sampler: "Sampler", settings: Settings, data: Config, overrides: Sequence[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the NELBO and the quality of any samples, and the lengths that were used."""
    from mdlm.evals import held_out
    from mdlm.evals.generation import SampleQuality

    if image := lm.model.vocabulary.image:
        if settings.samples or settings.seq_len not in (None, image.length):
            raise UserError("samples= and seq_len= are for text, and this is a model of images. Drop them.")
        idle = [f"data.{key}" for key in data if key != "path"]
        refuse_idle(overrides, idle, "images are read in the model's own format")
    corpus = held_out.open_corpus(data, lm)
    lm.tokenizer = lm.tokenizer or corpus.tokenizer  # prepared shards bring their own
    seq_len = held_out.choose_seq_len(corpus.validation, lm, settings.seq_len)
    length = None
    quality = None
    if settings.samples:  # built before the NELBO is measured, so that a mistake costs no time
        length = settings.length or lm.trained_length
        quality = SampleQuality(lm, sampler, corpus.validation, length, settings.samples, settings.judge)

    result = held_out.measure_nelbo(corpus.validation, lm, seq_len, settings.draws, settings.seed)
    _print(result)
    if quality:
        result |= quality.measure(settings.seed)
        for name in ("generated", "real"):
            figures = [f"{key} {_shown(value)}" for key, value in result[name].items() if key != "texts"]
            console.out.print(f"{name:20}{'  '.join(figures)}")
    return result, {"seq_len": seq_len, "length": length}


def _check(settings: Settings, data: Config, overrides: Sequence[str]) -> None:
    """Refuse what is wrong whether the model reads text or images."""
    from mdlm.data.listing import is_pattern, list_local
    from mdlm.data.remote import is_remote

    idle = [f"data.{key}" for key in _DATA_TRAINING]
    refuse_idle(overrides, idle, "evaluate scores all of data.path, and trains on nothing")
    if settings.reward:
        idle = ["samples", "judge", "draws", "seq_len", "sampler.stop_at_eos"]
        refuse_idle(overrides, idle, "reward= scores one completion a prompt, up to its end")
    else:
        refuse_idle(overrides, ["chat"], "without reward=, no prompt is completed")
    if not settings.samples and not settings.reward:
        refuse_idle(overrides, ["sampler", "judge"], "without samples=, none are drawn")
    if settings.length and not settings.samples and not settings.reward:
        raise UserError("length= is that of samples. Add samples=, or set the NELBO's with seq_len=.")
    on_disk(settings.checkpoint)
    if (path := data.get("path", "")) is None:
        raise UserError("data.path= is required. Name data that the model was not trained on.")
    if data.get("val_path") is not None:
        raise UserError("evaluate scores all of data.path, and no data.val_path. Name that data there.")
    is_local = data.get("_target_") == "mdlm.data.Files" and not is_remote(str(path))
    if is_local and not is_pattern(str(path)) and not Path(str(path)).expanduser().exists():
        list_local(str(path), "data.path")


def _print(figures: dict[str, Any]) -> None:
    for name, value in figures.items():
        console.out.print(f"{name:20}{_shown(value)}")


def _shown(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.4f}"


if __name__ == "__main__":
    run("evaluate", lambda config: main(config, job().overrides), __doc__, LITERAL)
