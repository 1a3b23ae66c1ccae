"""lm-evaluation-harness's own four tasks, read from local JSON lines in place of the Hub's data sets.

python experiments/harness/run.py RUN FOLDER [TASK ...]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import lm_eval
import yaml

DRAWS, LIMIT = 4, 200
RESULTS = Path(__file__).with_name("results.json")
TASKS = {  # the harness's definition, and the file in FOLDER
    "piqa": ("piqa/piqa.yaml", "piqa_validation.jsonl"),
    "arc_easy": ("arc/arc_easy.yaml", "arc_easy_validation.jsonl"),
    "hellaswag": ("hellaswag/hellaswag.yaml", "hellaswag_validation_1000.jsonl"),
    "lambada_openai": ("lambada/lambada_openai.yaml", "lambada_test.jsonl"),
}


def local_task(name: str, folder: Path) -> dict:
    definition, file = TASKS[name]
    return {
        "include": str(Path(lm_eval.__file__).parent / "tasks" / definition),
        "task": f"{name}_local",
        "tag": [],
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"test": str(folder.resolve() / file)}},
        "training_split": None,
        "validation_split": None,
        "test_split": "test",
    }


def main(run: str, folder: Path, names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            Path(scratch, f"{name}.yaml").write_text(yaml.safe_dump(local_task(name, folder)))
        command = [sys.executable, "-m", "mdlm.harness", "--model", "mdlm", "--batch_size", "auto"]
        command += ["--model_args", f"checkpoint={run},draws={DRAWS}", "--limit", str(LIMIT)]
        command += ["--include_path", scratch, "--tasks", ",".join(f"{name}_local" for name in names)]
        offline = {**os.environ, "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        subprocess.run([*command, "--output_path", scratch], check=True, env=offline)
        report = json.loads(next(Path(scratch).rglob("results*.json")).read_text())
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for task, scores in report["results"].items():
        metrics = {key.removesuffix(",none"): value for key, value in scores.items() if key.endswith(",none")}
        results[task] = {"draws": DRAWS, "records": report["n-samples"][task], **metrics}
    RESULTS.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:] or list(TASKS))
