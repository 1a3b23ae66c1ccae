"""Train a masked diffusion language model. `mdlm train run_dir=DIR` continues the run in DIR.

  mdlm train                                                   the bundled demo
  mdlm train data.path=corpus/ model=small trainer.steps=20000 run_dir=runs/mine
  mdlm train hardware=a100x4 optimizer=muon_adamw recipe=slm388 dry_run=true
  mdlm train recipe=sft init_from=runs/mine data.path=chat.jsonl
  mdlm train recipe=mnist_laptop run_dir=runs/digits           images; see docs/images.md
  mdlm train -m optimizer=muon_adamw,adamw seed=0,1,2          a sweep
  mdlm train grid=optimizers                                   a named one; see docs/sweeps.md

Groups, chosen as group=option:
  recipe task model adapter optimizer lr_schedule objective masking time_sampling weighting tweaks
  data curriculum hardware sampler tracker diagnostics grid

Common keys:
  data.path data.tokenizer trainer.steps trainer.batch_size trainer.seq_len optimizer.lr seed run_dir

--cfg job prints every key with its value; docs/keys.md explains them.
"""

import gc

from mdlm.config import command
from mdlm.config.overrides import TRAIN_LITERAL_KEYS
from mdlm.core import outputs
from mdlm.errors import UNFINISHED
from mdlm.parallel import cluster
from mdlm.sweeps.sweep import sweeping


def train(config: command.Config) -> float | None:
    """Return the final val/nelbo. A run that stops before its last step exits with status 75."""
    if cluster.is_only_task() and not config["dry_run"]:  # before waiting for torch and the data
        outputs.writable_folder(str(config["run_dir"] or "runs"), "run_dir")
        if save_dir := config["save"]["dir"]:
            outputs.writable_folder(str(save_dir), "save.dir")
    # These import torch, which --help and a refused command need not wait for.
    gc.disable()  # collecting among its millions of objects would take a fifth of the start-up
    from mdlm.parallel import launch
    from mdlm.training import fit

    gc.enable()
    with launch.under_launcher(config["hardware"].get("nodes", 1)):
        outcome = fit.train(config, command.job().overrides)
    if not outcome["finished"]:
        raise SystemExit(UNFINISHED)
    return outcome["nelbo"]


def main() -> None:
    command.run("train", train, __doc__, TRAIN_LITERAL_KEYS, sweeping)


if __name__ == "__main__":
    main()
