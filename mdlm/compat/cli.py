"""TorchDiff's flags, and the hand-over from a translated command to `mdlm`."""

import argparse
import math
import os
import re
import runpy
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import yaml

from mdlm.config.environment import overrides_for_storage
from mdlm.config.files import CONF
from mdlm.core import console
from mdlm.errors import UserError, did_you_mean
from mdlm.interop.torchdiff_files import SIZES, SMOLLM2
from mdlm.parallel.cluster import is_first_task
from mdlm.sweeps.settings import text

Keys = dict[str, Any]

CANVAS = 20
DEFAULT_MODEL = yaml.safe_load((CONF / "model" / "torchdiff.yaml").read_bytes())


@dataclass
class Command:
    name: str
    keys: Keys
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={text(value)}" for key, value in self.keys.items()]

    def run(self) -> None:
        words = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        words += ["mdlm", self.name, *map(shlex.quote, overrides_for_storage(self.overrides))]
        if is_first_task():
            console.err.print(f"This runs: {' '.join(words)}")
        module = f"mdlm.{self.name}"
        if self.environment:  # huggingface_hub has read its variables already, so this needs a new process
            sys.stdout.flush()
            line = [sys.executable, "-m", module, *self.overrides]
            os.execve(sys.executable, line, os.environ | self.environment)
        sys.argv[1:] = self.overrides
        runpy.run_module(module, run_name="__main__", alter_sys=True)


@contextmanager
def exit_on_error() -> Iterator[None]:
    console.start_logging(quiet=not is_first_task())
    try:
        yield
    except UserError as error:
        console.error(str(error))
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str | None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(name, f"{name} [flags]", description, formatter_class=formatter)

    def error(self, message: str) -> NoReturn:
        if unknown := re.match(r"unrecognized arguments: (--[\w-]+)", message):
            hint = did_you_mean(unknown[1], self._option_string_actions)
            raise UserError(f"{unknown[1]} is not a flag. {hint}")
        raise UserError(f"{message}. See {self.prog} --help.")

    def flags_and_keys(self, arguments: list[str] | None) -> tuple[argparse.Namespace, Keys]:
        self.add_argument("keys", nargs="*", metavar="key=value", help="mdlm's keys, which win")
        flags = self.parse_intermixed_args(arguments)
        if stray := [word for word in flags.keys if "=" not in word[1:]]:
            self.error(f"{stray[0]} is no flag or key=value. A switch takes no value; quote text with spaces")
        return flags, dict(word.split("=", 1) for word in flags.keys)


def _at_least(least: float, kind: type = int) -> Callable[[str], Any]:
    def number(typed: str) -> Any:
        if not least <= (value := kind(typed)) < math.inf:
            raise argparse.ArgumentTypeError(f"{typed} is not allowed: it must be {least} or more")
        return value

    number.__name__ = kind.__name__  # for argparse's "invalid int value"
    return number


COUNT = _at_least(1)
NATURAL = _at_least(0)
REAL = _at_least(0, float)


def add_flag(group: Any, flag: str, default: object, kind: object, about: str) -> None:
    """`kind` is a type, `bool` for a switch, or a list of choices."""
    if kind is bool:
        group.add_argument(f"--{flag}", action="store_true", help=about)
        return
    how = (
        {"choices": kind}
        if isinstance(kind, list)
        else {"type": kind, "metavar": "TEXT" if kind is str else "N"}
    )
    about = about if default is None else f"{about} (%(default)s)"
    group.add_argument(f"--{flag}", default=default, help=about, **how)


def add_model_flags(parser: Parser) -> None:
    add = partial(add_flag, parser.add_argument_group("model"))
    for flag, key in SIZES.items():
        add(flag, None, COUNT, f"model.{key} (the checkpoint's, else {DEFAULT_MODEL[key]})")
    add("canvas_size", None, NATURAL, f"0: whole sequences (the checkpoint's, else {CANVAS})")
    add("frozen_emb", False, bool, "a pretrained embedding that is never trained")
    add("frozen_emb_repo", SMOLLM2, str, "the model that it comes from")


def add_training_flags(parser: Parser) -> None:
    add = partial(add_flag, parser.add_argument_group("data"))
    add("data_dir", None, str, "a folder of *.bin shards, or a Hub dataset's address")
    add("dataset", "vovaRL/slm388-corpus", str, "downloaded when no shards are found")
    add("download_pattern", None, str, "a glob that limits the download")
    add("local_ssd_dir", "/tmp/slm388-corpus", str, "a folder on a local disk")
    add("clone_to_ssd", False, bool, "copy the shards there first")
    add("download_to_ssd", False, bool, "look only there, and else download")

    add = partial(add_flag, parser.add_argument_group("run"))
    add("total_steps", 85_000, COUNT, "the last step")
    add("batch_size", 512, COUNT, "sequences a step, over all devices")
    add("seq_len", 2048, COUNT, "the sequence length")
    add("context_ext_step", 75_000, NATURAL, "the last step before sequences of 4,096 tokens")
    add("train_block", None, NATURAL, "train only this noise band")
    add("seed", 42, NATURAL, "of the weights, the data order and the masks")
    add("log_interval", 20, COUNT, "steps between log lines")

    add = partial(add_flag, parser.add_argument_group("optimiser"))
    add("optimizer", "auto", ["auto", "muon", "adamw"], "auto: adamw for --train_block 0, else muon")
    add("lr", 2.5e-4, REAL, "the peak learning rate")
    add("min_lr", 3e-5, REAL, "the final learning rate")
    add("weight_decay", 0.01, REAL, "of matrices other than the embedding")
    add("lr_scheduler", "wsd", ["wsd", "cosine"], "what follows the warm-up")
    add("warmup_steps", 1000, NATURAL, "counted from step 1")
    add("decay_steps", None, int, "the length of WSD's decay")
    add("decay_ratio", 0.1, REAL, "or its share of the run")
    add("decay_type", "cosine", ["cosine", "linear", "1-sqrt"], "its shape")

    add = partial(add_flag, parser.add_argument_group("checkpoints"))
    add("checkpoint", None, str, "continue from this one, TorchDiff's or mdlm's")
    add("start_step", None, COUNT, "the first step; unset: the one after the checkpoint's")
    add("checkpoint_dir", "./checkpoints", str, "the run folder")
    add("checkpoint_interval", 2500, COUNT, "steps between saves, and between validations")
    add("repo_id", os.environ.get("HF_REPO_ID"), str, "a Hub model repo for them; unset: $HF_REPO_ID")

    add = partial(add_flag, parser.add_argument_group("speed"))
    add("micro_batch_size", None, COUNT, "sequences a micro-batch; unset: what fits")
    add("grad_accum_steps", None, COUNT, "or micro-batches a step")
    add("gradient_checkpointing", False, bool, "recompute each layer in the backward pass")
    add("attn_impl", "sdpa", ["sdpa", "auto", "flash", "flash4", "xla"], "auto: flex attention on a GPU")
    add("no_compile", False, bool, "never use torch.compile")
    add("compile", False, bool, "the default: compile when the run is long enough to repay it")
    add("mode", "train", ["train", "bench"], "bench only times steps")
    add("synthetic_bench", False, bool, "on random tokens")
    add("bench_steps", 20, COUNT, "timed steps")
    add("bench_warmup", 3, NATURAL, "untimed steps, at least one a band")
    add("local_rank", -1, int, "-1: $LOCAL_RANK")

    add = partial(add_flag, parser.add_argument_group("accepted, with a note on why they do not apply"))
    modes = ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
    add("compile_mode", "default", modes, "of torch.compile")
    add("max_insert", 4, int, "the insertion head's size")
    add("reset_data_stream", False, bool, "read the shards from their start")
    add("clean_future_checkpoints", False, bool, "delete later checkpoints from the Hub")
