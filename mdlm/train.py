"""Train a masked diffusion language model. The same command with the same run_dir continues it.

  mdlm train                                                   the bundled demo
  mdlm train data.path=corpus/ model=small trainer.steps=20000 run_dir=runs/mine
  mdlm train hardware=a100x4 optimizer=muon_adamw recipe=slm388 dry_run=true
  mdlm train recipe=sft init_from=runs/mine data.path=chat.jsonl
  mdlm train -m optimizer=muon_adamw,adamw seed=0,1,2          a sweep

Groups, chosen as group=option:
  recipe model optimizer lr_schedule objective masking time_sampling weighting
  data curriculum hardware sampler

Common keys:
  data.path data.tokenizer trainer.steps trainer.batch_size trainer.seq_len optimizer.lr seed run_dir

--cfg job prints every key with its value; docs/configuration.md explains them.
"""

import logging
import os
import re
import sys

from mdlm.config import command

log = logging.getLogger("mdlm.train")

_DATA_TEXT = ("path", "val_path", "tokenizer", "stage_dir", "separator", "text_field")
LITERAL = ("run_dir", "init_from", "resume_from", "save.dir", *(f"data.{key}" for key in _DATA_TEXT))


def train(config: command.Config) -> float | None:
    """Returns the final val/nelbo."""
    from mdlm.parallel import launch, world
    from mdlm.run import job, typed
    from mdlm.run.setup import Setup
    from mdlm.trainer import SIGNAL

    overrides, arm = command.job()
    with launch.under_launcher(config["hardware"].get("nodes", 1)):
        typed.name_folders(config, overrides, arm)
        config = typed.apply_typed(world.agreed(config), typed.typed_keys(overrides))
        setup = Setup(config)
        typed.check_typed(setup, typed.typed_keys(overrides))
        if str(config["data"].get("path")).startswith("bundled:"):
            log.info("This is the bundled demo text. Name your own with data.path=FILE_OR_FOLDER.")
        if setup.run.dry_run:
            from mdlm.run.dry import dry_run

            dry_run(setup)
            return None
        line = ["mdlm", "train", *overrides]
        if launch.starts_processes(setup.hardware):
            outcome = launch.start(job.train_rank, {"config": config, "command": line}, setup.hardware)
        else:
            outcome = job.train(setup, line)
    if outcome["stopped_by"] == SIGNAL:
        raise SystemExit(0)  # a sweep must not go on to its next arm
    return outcome["nelbo"]


def _agree_on_sweep_folder() -> None:
    """Under torchrun each rank would name the sweep by its own clock."""
    import datetime

    from mdlm.parallel import launch, world

    if not any(re.match(r"\+*hydra\.sweep\.dir=", argument) for argument in sys.argv):
        with launch.under_launcher(nodes=1):
            name = world.agreed(f"multirun/{datetime.datetime.now():%Y-%m-%d/%H-%M-%S}")
        sys.argv.append(f"hydra.sweep.dir={name}")


def main() -> None:
    if command.is_multirun(sys.argv) and "RANK" in os.environ:
        _agree_on_sweep_folder()
    command.run("train", train, __doc__, LITERAL)


if __name__ == "__main__":
    main()
