"""The flags of TorchDiff's trainer. A size that is left out comes from the checkpoint or from the model's config."""

import argparse
import os

from mdlm.compat.command import at_least
from mdlm.interop.torchdiff_files import SIZES, SMOLLM2

CANVAS = 20
DEFAULT_SIZES = {"dim": 512, "heads": 8, "head_dim": 64, "ff_dim": 1408, "bands": 3, "layers": 6}
COUNT, NATURAL, REAL = at_least(1), at_least(0), at_least(0, float)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    for flag, key in SIZES.items():
        about = f"model.{key} (the checkpoint's, else {DEFAULT_SIZES[key]})"
        add(f"--{flag}", type=COUNT, metavar="N", help=about)
    add("--canvas_size", type=NATURAL, metavar="N", help="0: whole rows (the checkpoint's, else 20)")
    add("--frozen_emb", action="store_true", help="a pretrained embedding that is never trained")
    add("--frozen_emb_repo", default=SMOLLM2, metavar="REPO", help="whose it is (%(default)s)")


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, default: object, kind: object, about: str) -> None:
        about += "" if default is None or kind is bool else " (%(default)s)"
        how: dict = {"type": kind, "metavar": "PATH" if kind is str else "N"}
        if kind is bool:
            how = {"action": "store_true"}
        elif isinstance(kind, list):
            how = {"choices": kind}
        group.add_argument(f"--{flag}", default=default, help=about, **how)

    group = parser.add_argument_group("data")
    add("data_dir", None, str, "a folder of *.bin shards, or a Hub dataset's address")
    add("dataset", "vovaRL/slm388-corpus", str, "downloaded when no shards are found")
    add("download_pattern", None, str, "a glob that limits the download")
    add("local_ssd_dir", "/tmp/slm388-corpus", str, "a folder on a local disk")
    add("clone_to_ssd", False, bool, "copy the shards there first")
    add("download_to_ssd", False, bool, "look only there, and else download")

    group = parser.add_argument_group("run")
    add("total_steps", 85_000, COUNT, "the last step")
    add("batch_size", 512, COUNT, "rows a step, over all devices")
    add("seq_len", 2048, COUNT, "tokens a row")
    add("context_ext_step", 75_000, NATURAL, "the last step before rows of 4,096 tokens")
    add("train_block", None, NATURAL, "train only this noise band")
    add("seed", 42, NATURAL, "of the weights, the rows and the masks")
    add("log_interval", 20, COUNT, "steps between log lines")

    group = parser.add_argument_group("optimiser")
    add("optimizer", "auto", ["auto", "muon", "adamw"], "auto: adamw for --train_block 0, else muon")
    add("lr", 2.5e-4, REAL, "the peak rate")
    add("min_lr", 3e-5, REAL, "the last rate")
    add("weight_decay", 0.01, REAL, "of matrices other than the embedding")
    add("lr_scheduler", "wsd", ["wsd", "cosine"], "what follows the warm-up")
    add("warmup_steps", 1000, NATURAL, "counted from step 1")
    add("decay_steps", None, int, "the length of WSD's decay")
    add("decay_ratio", 0.1, REAL, "or its share of the run")
    add("decay_type", "cosine", ["cosine", "linear", "1-sqrt"], "its shape")

    group = parser.add_argument_group("checkpoints")
    add("checkpoint", None, str, "continue from this one, TorchDiff's or mdlm's")
    add("start_step", None, COUNT, "the first step; unset: the one after the checkpoint's")
    add("checkpoint_dir", "./checkpoints", str, "the run folder")
    add("checkpoint_interval", 2500, COUNT, "steps between saves, and between validations")
    add("repo_id", os.environ.get("HF_REPO_ID"), str, "a Hub model repo for them; unset: $HF_REPO_ID")

    group = parser.add_argument_group("speed")
    add("micro_batch_size", None, COUNT, "rows a forward pass; unset: what fits")
    add("grad_accum_steps", None, COUNT, "or forward passes a step")
    add("gradient_checkpointing", False, bool, "recompute each layer in the backward pass")
    add("attn_impl", "sdpa", ["sdpa", "auto", "flash", "flash4", "xla"], "auto: flex attention on a GPU")
    add("no_compile", False, bool, "never use torch.compile")
    add("compile", False, bool, "the default: compile when the run is long enough to repay it")
    add("mode", "train", ["train", "bench"], "bench only times steps")
    add("synthetic_bench", False, bool, "on random tokens")
    add("bench_steps", 20, COUNT, "timed steps")
    add("bench_warmup", 3, NATURAL, "untimed steps, at least one a band")
    add("local_rank", -1, int, "-1: $LOCAL_RANK")

    group = parser.add_argument_group("accepted, with a note on why they do not apply")
    modes = ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
    add("compile_mode", "default", modes, "of torch.compile")
    add("max_insert", 4, int, "the insertion head's size")
    add("reset_data_stream", False, bool, "read the shards from their start")
    add("clean_future_checkpoints", False, bool, "delete later checkpoints from the Hub")
