"""TorchDiff's trainer: translates its flags into an mdlm command, prints that, and runs it.

  torchdiff-train --data_dir corpus/ --batch_size 64 --total_steps 2000
  torchdiff-train --data_dir corpus/ --checkpoint checkpoints/model_step_2500.safetensors
  torchdiff-train --mode bench --synthetic_bench --batch_size 8 --seq_len 512
  torchdiff-train --data_dir corpus/ dry_run=true

docs/torchdiff.md lists what differs from TorchDiff.
"""

import logging
import math
import os
from argparse import Namespace

from mdlm.compat import corpus
from mdlm.compat.checkpoints import Checkpoint, continuation, find, run_folder, run_repo
from mdlm.compat.cli import (
    CANVAS,
    DEFAULT_MODEL,
    Command,
    Keys,
    Parser,
    add_model_flags,
    add_training_flags,
    exit_on_error,
)
from mdlm.core.hub_client import check_id, token
from mdlm.errors import UserError
from mdlm.interop.torchdiff_files import SIZES, usual_tokenizer

log = logging.getLogger("mdlm.compat.train")

_FROZEN_WIDTHS = {"dim": 576, "heads": 9, "ff_dim": 1536}
_NOT_INHERITED = ("_target_", "train_band")
# Other keys are derived from these, so a key=value cannot stand in for the flag.
_CHOSEN_BY = {
    "run_dir": "--checkpoint_dir",
    "optimizer": "--optimizer",
    "lr_schedule": "--lr_scheduler",
    "objective": "--canvas_size",
    "curriculum": "--context_ext_step",
    "model": "--d and the other sizes",
}
_WITHOUT_EFFECT = {
    "compile_mode": "layers are compiled one by one, and hardware.cuda_graphs says whether they are graphed",
    "max_insert": "the insertion and deletion heads are gone, since nothing used them",
    "reset_data_stream": "the data is shuffled by the step and the seed. Change --seed for another order",
    "clean_future_checkpoints": "this command deletes no checkpoint. Name a new --repo_id for a fresh history",
}


def make_parser() -> Parser:
    parser = Parser("torchdiff-train", __doc__)
    add_model_flags(parser)
    add_training_flags(parser)
    return parser


def translate(arguments: list[str] | None = None) -> Command:
    parser = make_parser()
    flags, typed = parser.flags_and_keys(arguments)
    for key, flag in _CHOSEN_BY.items():
        if key in typed:
            raise UserError(
                f"{key}={typed[key]} would undo what the flags set. Use {flag}, or edit the mdlm command "
                "that dry_run=true prints."
            )
    _warn_of_unused_flags(flags, parser)
    if flags.repo_id:
        check_id("--repo_id (or $HF_REPO_ID)", flags.repo_id)
    optimizer = _optimizer(flags) | _lr_schedule(flags)
    bench = flags.mode == "bench"
    data = None if bench and flags.synthetic_bench else corpus.find(flags)
    uploads = {} if bench else _uploads(flags, typed)
    start = find(flags.checkpoint, flags.repo_id) if flags.checkpoint else None

    keys: Keys = {"recipe": "slm388", **_model(flags, start), **optimizer, **_hardware(flags)}
    keys |= {"seed": flags.seed, "trainer.batch_size": flags.batch_size, "trainer.seq_len": flags.seq_len}
    if start:
        keys["data.vocab_size"] = start.config.vocab_size
    if start and data:
        keys["data.mask_id"] = start.config.mask_id
    if start or bench or not usual_tokenizer():  # a checkpoint brings its own
        keys["data.tokenizer"] = None
    if data:
        keys |= data.keys | ({"data.weights.sft": 1} if data.only_sft else {})
    if data and not bench:
        keys["curriculum.phases"] = corpus.phases(flags.context_ext_step, data.only_sft)
        keys |= _run(flags, start) | uploads
    else:
        warmup = max(keys.get("model.bands", DEFAULT_MODEL["bands"]), flags.bench_warmup)
        keys |= {"curriculum": "constant", "warmup": warmup, "timed": flags.bench_steps}
    environment = dict(data.environment if data else {})
    if flags.local_rank >= 0:
        environment["LOCAL_RANK"] = str(flags.local_rank)
    return Command(flags.mode, keys | typed, environment)


def _model(flags: Namespace, start: Checkpoint | None) -> Keys:
    model: Keys = {}
    if start:
        start.check_sizes(flags)
        model = {key: start.config.model[key] for key in start.config.model if key not in _NOT_INHERITED}
    elif flags.frozen_emb:
        model = _FROZEN_WIDTHS | {"embedding_from": flags.frozen_emb_repo}
    model |= {key: getattr(flags, flag) for flag, key in SIZES.items() if getattr(flags, flag)}
    if flags.frozen_emb:
        model["train_embedding"] = False
    if flags.train_block is not None:
        if flags.train_block >= (bands := model.get("bands", DEFAULT_MODEL["bands"])):
            raise UserError(f"--train_block {flags.train_block} is no band. Choose from 0 to {bands - 1}.")
        model["train_band"] = flags.train_block
    canvas = flags.canvas_size if flags.canvas_size is not None else start.canvas_size if start else CANVAS
    objective = {"objective": "block", "objective.block_size": canvas} if canvas else {"objective": "mdlm"}
    return {"model": "torchdiff", **_under("model", model), **objective}


def _optimizer(flags: Namespace) -> Keys:
    keys = {"optimizer.lr": flags.lr, "optimizer.weight_decay": flags.weight_decay}
    if flags.optimizer == "adamw" or (flags.optimizer == "auto" and flags.train_block == 0):
        return {"optimizer": "adamw", "+optimizer.decay_embedding": False} | keys
    muon = {"scaling": "original", "adamw_lr_scale": 0.5, "decay_embedding": False}
    return _under("optimizer", muon) | keys


def _lr_schedule(flags: Namespace) -> Keys:
    if flags.lr == 0 or flags.lr < flags.min_lr:
        raise UserError(f"--lr {flags.lr} must be above 0 and no less than --min_lr {flags.min_lr}.")
    schedule = {"warmup_steps": flags.warmup_steps, "floor": float(f"{flags.min_lr / flags.lr:.12g}")}
    if flags.lr_scheduler == "cosine":
        schedule["decay_ratio"] = None
    elif (flags.decay_steps or 0) > 0:
        schedule |= {"decay_steps": flags.decay_steps, "shape": flags.decay_type}
    else:
        schedule |= {"decay_ratio": flags.decay_ratio, "shape": flags.decay_type}
    return {"lr_schedule": "torchdiff"} | _under("lr_schedule", schedule)


def _hardware(flags: Namespace) -> Keys:
    micro_batch_size = flags.micro_batch_size
    if flags.grad_accum_steps:
        from mdlm.parallel.hardware import Hardware

        micro_batch_size = math.ceil(flags.batch_size / (Hardware().ranks * flags.grad_accum_steps))
    chosen = {
        "micro_batch_size": micro_batch_size,
        "activation_checkpoint": "full" if flags.gradient_checkpointing else None,
        "attention": "sdpa" if flags.attn_impl in ("sdpa", "xla") else None,
        "sdpa": flags.attn_impl if flags.attn_impl.startswith("flash") else None,
        "compile": False if flags.no_compile else None,
    }
    return _under("hardware", {key: value for key, value in chosen.items() if value is not None})


def _under(group: str, keys: Keys) -> Keys:
    return {f"{group}.{key}": value for key, value in keys.items()}


def _run(flags: Namespace, start: Checkpoint | None) -> Keys:
    run_dir = run_folder(flags.checkpoint_dir, flags.train_block)
    return {
        "trainer.steps": flags.total_steps,
        "trainer.log_every": flags.log_interval,
        "trainer.eval_every": flags.checkpoint_interval,
        "trainer.eval_tokens": 2 * flags.batch_size * flags.seq_len,
        "trainer.prompts": [],
        "save.every": flags.checkpoint_interval,
        "run_dir": run_dir,
        **continuation(run_dir, start, flags.start_step),
    }


def _uploads(flags: Namespace, typed: Keys) -> Keys:
    """Return the keys that say where checkpoints are uploaded, and how many are kept."""
    keep_all: Keys = {"save.keep": 10**6}
    if not flags.repo_id or "hub.repo_id" in typed:
        return keep_all
    if typed.get("dry_run") != "true":
        token()  # without one, a private repo of TorchDiff's would pass for a new one
    if (repo_id := run_repo(flags.repo_id, flags.train_block)) != flags.repo_id:
        log.info(f"A repo holds one run, so this one uploads to {repo_id}.")
    return {"hub.repo_id": repo_id} | (keep_all if os.environ.get("KEEP_LOCAL_CHECKPOINTS") else {})


def _warn_of_unused_flags(flags: Namespace, parser: Parser) -> None:
    reasons = dict(_WITHOUT_EFFECT)
    if flags.mode != "bench":
        reasons |= dict.fromkeys(("synthetic_bench", "bench_steps", "bench_warmup"), "it needs --mode bench")
    if flags.lr_scheduler != "wsd":
        reasons |= dict.fromkeys(("decay_steps", "decay_ratio", "decay_type"), "it needs --lr_scheduler wsd")
    if not flags.frozen_emb:
        reasons["frozen_emb_repo"] = "it needs --frozen_emb"
    for flag, reason in reasons.items():
        if getattr(flags, flag) != parser.get_default(flag):
            log.warning(f"--{flag} has no effect: {reason}.")


def main() -> None:
    with exit_on_error():
        translate().run()


if __name__ == "__main__":
    main()
