"""The objectives at equal tokens on Tiny Shakespeare. Train one run for each, named after it, then:

python experiments/objectives/compare.py runs/mdlm runs/block runs/autoregressive
"""

import json
import sys
import tempfile
from pathlib import Path

from mdlm import evaluate
from mdlm.config.command import compose

TEXT = Path(evaluate.__file__).parent / "assets" / "tinyshakespeare.txt"
RESULTS = Path(__file__).with_name("results.json")
OVERRIDES = ["draws=4", "samples=48"]
KEPT = ("nelbo", "nelbo_stderr", "perplexity", "bits_per_byte", "tokens", "generated", "real", "model_step")


def main(runs: list[Path]) -> None:
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    text = TEXT.read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        held_out = Path(folder, "held_out.txt")
        held_out.write_bytes(text[-(len(text) // 10) :])  # what training holds out
        for run in runs:
            overrides = [f"checkpoint={run}", f"data.path={held_out}", *OVERRIDES]
            result = evaluate.main(compose("evaluate", overrides, evaluate.LITERAL))
            result["generated"]["texts"] = result["generated"]["texts"][:3]
            last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
            results[run.name] = {"training_tokens": last["tokens"], **{key: result[key] for key in KEPT}}
            RESULTS.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main([Path(run) for run in sys.argv[1:]])
