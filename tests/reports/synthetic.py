"""Run folders whose results are known. The NELBO falls on a straight line, by 1 over 10,000 tokens."""

import json
from pathlib import Path

import yaml

from mdlm.reports import Run

OPTIMIZERS = {
    "adamw": {"_target_": "mdlm.optim.AdamW", "lr": 0.001},
    "muon_adamw": {"_target_": "mdlm.optim.MuonAdamW", "lr": 0.001, "momentum": 0.95, "ns_steps": 5},
}


def records_of(final, steps=100, speed=500):
    return [
        {"step": step, "tokens": 100 * step, "perf/tokens_per_s": speed, "val/nelbo": final + 1 - step / 100}
        for step in range(25, steps + 1, 25)
    ]


def write_run(root, final, seed=0, optimizer="muon_adamw", records=None, untyped=None, **keys):
    """`keys` are the optimiser's, as typed on the command line."""
    folder = Path(root) / f"run{len(list(Path(root).glob('run*'))):03}"
    folder.mkdir(parents=True)
    config = {"seed": seed, "run_dir": str(folder), "name": folder.name, "trainer": {"steps": 100}}
    config |= {"optimizer": OPTIMIZERS[optimizer] | keys} | (untyped or {})
    typed = [f"optimizer.{key}={value}" for key, value in keys.items()]
    if optimizer == "adamw":
        typed.append("optimizer=adamw")
    record = {"format": "mdlm-run", "version": 1, "starts": [{"command": ["mdlm", "train", *typed]}]}
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    (folder / "run.json").write_text(json.dumps(record))
    (folder / "metrics.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records or records_of(final)))
    return folder


def in_memory(option, seed, final):
    return Run(
        Path(option), {"masking": option}, {"seed": str(seed)}, ["masking"], "finished", records_of(final)
    )


DIVERGED = [{"step": 25, "tokens": 2500, "train/loss": None}]
