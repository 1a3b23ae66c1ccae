"""The runs of this study: python -m experiments.post_training.run PAIRS [--only NAME ...]

Some start from runs of experiments/adaptation, which must have been made first.
"""

import argparse
import csv
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mdlm
from experiments import runs
from mdlm.data import Files
from mdlm.evals.rewarded import measure_reward
from mdlm.evals.rollouts import Reward
from mdlm.sampling import Confidence, Even, Sampler, Threshold

FOLDER = Path("multirun/post_training")
SEEDS = (0, 1, 2)
ON_THE_CPU = "hardware=cpu hardware.precision=fp32 trainer.eval_every=null save.every=null"
GRPO = f"recipe=grpo data.path={FOLDER}/sudoku task.reward=mdlm.rewards.sudoku task.length=17"
DISTILL = f"recipe=distill data.path={FOLDER}/sudoku task.length=17 trainer.steps=200 trainer.batch_size=32"
OTHER_TASK = """recipe=grpo init_from=multirun/adaptation/scratch_auto task.length=6
    task.reward=experiments.post_training.run.ends_a_sentence"""
DPO = "recipe=dpo init_from=multirun/adaptation/sft_0.00013 task.draws=1 trainer.batch_size=8"
SAMPLERS = {
    "default": Sampler(),
    "surest first": Sampler(Even(), Confidence(), temperature=0),
    "one pass": Sampler(Even(1), Confidence(), temperature=0),
    "threshold 0.9": Sampler(Threshold(0.9), Confidence(), temperature=0),
    "threshold 0.999": Sampler(Threshold(0.999), Confidence(), temperature=0),
}
Figures = dict[str, Any]


def sudoku_model(name: str, keys: str, *samplers: str) -> Figures:
    """Train a model, and score it on the test puzzles."""
    if not (FOLDER / "sudoku").exists():
        runs.mdlm("puzzles", "kind=sudoku", f"output={FOLDER}/sudoku")
    runs.train(FOLDER / name, f"{keys} {ON_THE_CPU} trainer.eval_tokens=1000")
    lm = mdlm.load(FOLDER / name)
    reward = Reward("mdlm.rewards.sudoku", "reward")
    figures = {}
    for sampler in samplers:
        result = measure_reward(
            lm, SAMPLERS[sampler], reward, Files(f"{FOLDER}/sudoku/test.jsonl"), 17, True, 0
        )
        figures[f"solved, {sampler}"] = result["reward"]
        if sampler.startswith("threshold"):
            figures[f"passes, {sampler}"] = result["passes"]
    return figures


def ends_a_sentence(completions: list[str]) -> list[float]:
    """A reward that nothing was tuned on: the completion has one full stop, at its end."""
    return [float(text.endswith(".") and text.count(".") == 1) for text in completions]


def other_task(name: str, keys: str) -> Figures:
    return {"val/reward": runs.train(FOLDER / name, f"{keys} {ON_THE_CPU}")[-1]["val/reward"]}


def dpo(name: str, keys: str) -> Figures:
    last = runs.train(FOLDER / name, f"{keys} {ON_THE_CPU}")[-1]
    return {key: last[key] for key in ("val/preference_accuracy", "val/preference_loss", "val/chosen_gain")}


def arms(pairs: str) -> dict[str, Callable[[str], Figures]]:
    def on_sudoku(keys: str, *samplers: str) -> Callable[[str], Figures]:
        return lambda name: sudoku_model(name, keys, *samplers)

    few_passes = list(SAMPLERS)[1:]
    other = f"{OTHER_TASK} data.path={pairs}"  # its instructions are the prompts
    found = {
        "start": on_sudoku(f"recipe=sudoku data.path={FOLDER}/sudoku", "default", "surest first"),
        "teacher": on_sudoku(f"recipe=sudoku data.path={FOLDER}/sudoku trainer.steps=400", *few_passes),
        "other_start": functools.partial(other_task, keys=f"{other} trainer.steps=1 optimizer.lr=0"),
        "other": functools.partial(other_task, keys=f"{other} trainer.steps=250"),
    }
    grpo = f"{GRPO} init_from={FOLDER}/start"
    distill = f"{DISTILL} init_from={FOLDER}/teacher"
    for estimator in ("trajectory", "elbo", "spg", "d1"):
        found[f"{estimator}_0"] = on_sudoku(f"{grpo} trainer.steps=100 task/estimator={estimator}", "default")
    found["sdtt_0"] = on_sudoku(f"{distill} task._target_=experiments.post_training.sdtt.SDTT", *few_passes)
    for seed in SEEDS:
        found[f"grpo_{seed}"] = on_sudoku(f"{grpo} seed={seed}", "default", "surest first")
        found[f"dparallel_{seed}"] = on_sudoku(f"{distill} seed={seed}", *few_passes)
        found[f"dpo_{seed}"] = functools.partial(
            dpo, keys=f"{DPO} data.path={pairs} trainer.steps=20 seed={seed}"
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", help="a file of preference pairs")
    parser.add_argument("--only", nargs="+", help="make these runs, such as spg_0, and write no table")
    options = parser.parse_args()
    rows = [["run", "figure", "value"]]
    for name, measure in arms(options.pairs).items():
        if options.only and name not in options.only:
            continue
        if not (file := FOLDER / f"{name}.json").exists():
            file.write_text(json.dumps(measure(name)))
        rows += [[name, figure, f"{value:.3f}"] for figure, value in json.loads(file.read_text()).items()]
    if not options.only:
        with Path(__file__).with_name("results.csv").open("w", newline="") as table:
            csv.writer(table, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
