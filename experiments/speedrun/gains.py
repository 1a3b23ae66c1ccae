"""What each of the speedrun's changes to the demo gains, on a split of the training text and on a second text."""

import argparse
import json
import subprocess
import sys
from importlib import resources
from pathlib import Path

from mdlm.tracking import read_metrics

# Each is added to those before it.
CHANGES = {
    "the demo": "",
    "rate, momentum and decay": "optimizer=muon_short optimizer.lr=1e-2 optimizer.weight_decay=0.05",
    "clipped masking": "masking=clipped",
    "convolutions, one attention": "model=local",
}
SHORT = (
    "trainer.steps=400 trainer.eval_every=null trainer.eval_draws=1 trainer.prompts=[] hardware.compile=false"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("second_text", type=Path)
    parser.add_argument(
        "--folder", type=Path, default=Path("runs/gains"), help="finished runs are not repeated"
    )
    options = parser.parse_args()
    # The demo validates on the last tenth. Here that tenth is left out, and the one before it validates.
    shakespeare = resources.files("mdlm").joinpath("assets/tinyshakespeare.txt").read_bytes()
    options.folder.mkdir(parents=True, exist_ok=True)
    (split := options.folder / "split.txt").write_bytes(shakespeare[: len(shakespeare) * 9 // 10])
    results = {}
    # The recipe is named, since a data.path would otherwise choose recipe=auto.
    keys = f"recipe=shakespeare {SHORT} hub.repo_id=null"
    for number, (change, more) in enumerate(CHANGES.items()):
        keys += f" {more}"
        for name, text in (("split", split), ("second text", options.second_text)):
            run_dir = options.folder / f"{name} {number}"
            line = [
                sys.executable,
                "-m",
                "mdlm.train",
                *keys.split(),
                f"data.path={text}",
                f"run_dir={run_dir}",
            ]
            subprocess.run(line, check=True, stdout=subprocess.DEVNULL)
            results.setdefault(change, {})[name] = round(read_metrics(run_dir)[-1]["val/nelbo"], 4)
        print(f"{change:30}{results[change]}", flush=True)
    Path(__file__).with_name("gains.json").write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
