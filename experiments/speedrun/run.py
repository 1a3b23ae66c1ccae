"""Loss per second on Tiny Shakespeare's last tenth: python -m experiments.speedrun.run [ARM ...]

A run is timed from its command's start to its end, with empty caches. Run it on an idle machine. Runs that
results.json holds are not repeated.
"""

import argparse
import json
import math
import os
import tempfile
import time
from pathlib import Path

import mdlm
from experiments import runs

TEXT = Path(mdlm.__file__).parent / "assets" / "tinyshakespeare.txt"
RESULTS = Path(__file__).with_name("results.json")
COMMON = "hardware=cpu hardware.precision=fp32 save.every=null"
LONG = """model.dim=128 model.layers=4 trainer.seq_len=256 trainer.batch_size=8 lr_schedule=linear
    trainer.eval_every=1000 trainer.log_every=100"""
ARMS = {
    "speedrun": "recipe=speedrun trainer.prompts=[]",
    "long": f"{LONG} trainer.steps=7000 optimizer.weight_decay=0.3 trainer.eval_draws=8",
    "long autoregressive": f"{LONG} objective=autoregressive trainer.steps=1200 optimizer.weight_decay=1",
}


def measure(keys: str) -> dict:
    text = TEXT.read_text()
    cut = len(text) * 9 // 10
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.txt").write_text(text[:cut])
        (folder / "val.txt").write_text(text[cut:])
        os.environ.update(MDLM_CACHE=f"{folder}/cache", TORCHINDUCTOR_CACHE_DIR=f"{folder}/compiled")
        data = f"data.path={folder}/train.txt data.val_path={folder}/val.txt"
        started = time.monotonic()
        records = runs.train(folder / "run", f"{data} {COMMON} {keys}")
        seconds = time.monotonic() - started
    curve = {
        each["tokens"]: round(each["val/bits_per_byte"] * math.log(2), 4)
        for each in records
        if "val/nelbo" in each
    }
    return {
        "seconds": round(seconds, 1),
        "threads": os.environ.get("OMP_NUM_THREADS", "all"),
        "nats_per_byte": curve,
    }


def stored() -> dict:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arms", nargs="*", default=ARMS, help=", ".join(ARMS))
    parser.add_argument("--seeds", nargs="*", type=int, default=[0])
    options = parser.parse_args()
    for arm in options.arms:
        for seed in options.seeds:
            if (name := f"{arm}, seed {seed}") not in stored():
                result = measure(f"{ARMS[arm]} seed={seed}")
                RESULTS.write_text(json.dumps(stored() | {name: result}, indent=2) + "\n")
            print(name, stored()[name])


if __name__ == "__main__":
    main()
