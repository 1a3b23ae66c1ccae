"""Quality against forward passes, for each sampler, on a model trained on Tiny Shakespeare.

python experiments/samplers/quality.py RUN [ARM ...]

Points that quality.json already holds are kept: delete it to start again.
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

import mdlm
from mdlm.config.command import compose
from mdlm.config.instantiate import instantiate
from mdlm.data import Files
from mdlm.evals.generation import Judge, passages, quality

SAMPLES, LENGTH, JUDGE = 48, 128, "openai-community/gpt2"
RESULTS = Path(__file__).with_suffix(".json")
PLOT = Path(__file__).with_name("samplers.png")


def sweep(fixed: str, key: str, *values: float) -> list[str]:
    return [f"{fixed} sampler.{key}={value}" for value in values]


ARMS = {
    "first_hitting": sweep("sampler=first_hitting", "pace.steps", 8, 32, 128),
    "ancestral": sweep("sampler=ancestral", "pace.steps", 8, 32, 128),
    "remdm": sweep("sampler=remdm sampler.top_p=0.9", "pace.steps", 8, 32, 256),
    "confidence": sweep("sampler=confidence", "pace.steps", 8, 32, 128),
    "threshold": sweep("sampler=threshold sampler/cache=dual", "pace.threshold", 0.1, 0.3, 0.9),
    "blocks of 4": sweep("sampler=first_hitting sampler.block_size=4", "pace.steps", 64, 128),
}


def measure(run: str, arms: list[str]) -> dict:
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    lm, judge = mdlm.load(run), Judge(JUDGE)

    def record(name: str, sequences: list, **more: float) -> None:
        texts = [lm.decode(tokens) for tokens in sequences]
        results[name] = {**quality(judge, texts, sequences), **more, "example": texts[0]}
        RESULTS.write_text(json.dumps(results, indent=2) + "\n")
        print(name, results[name])

    if "real" not in results:
        record(
            "real", passages(Files("bundled:tinyshakespeare").open().validation, LENGTH, SAMPLES, lm.mask_id)
        )
    for point in (point for arm in arms for point in ARMS[arm] if point not in results):
        config = compose("sample", ["checkpoint=null", "sampler.stop_at_eos=false", *point.split()])
        canvases = [lm.canvas([], LENGTH, index) for index in range(SAMPLES)]
        instantiate(config["sampler"], "sampler").fill(lm.network, canvases)
        record(
            point, [canvas.tokens for canvas in canvases], passes=sum(c.passes for c in canvases) / SAMPLES
        )
    return results


def plot(results: dict) -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    for arm, points in ARMS.items():
        found = [results[point] for point in points if point in results]
        passes, perplexity, stderr, entropy = (
            [entry[key] for entry in found]
            for key in ("passes", "perplexity", "perplexity_stderr", "entropy")
        )
        left.errorbar(passes, perplexity, stderr, marker="o", capsize=2)
        right.plot(passes, entropy, marker="o", label=arm)
    for axes, key, title in (
        (left, "perplexity", "Perplexity under GPT-2"),
        (right, "entropy", "Entropy, nats"),
    ):
        axes.axhline(results["real"][key], color="black", linestyle=":", label="real text")
        axes.set(xscale="log", xlabel="forward passes", title=title)
        axes.set_xticks([8, 16, 32, 64, 128], ["8", "16", "32", "64", "128"])
        axes.set_xticks([], minor=True)
        axes.spines[["top", "right"]].set_visible(False)
    left.set_yscale("log")
    left.set_yticks([200, 500, 1000, 2000], ["200", "500", "1,000", "2,000"])
    left.set_yticks([], minor=True)
    figure.legend(*right.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(PLOT, dpi=110)


if __name__ == "__main__":
    plot(measure(sys.argv[1], sys.argv[2:] or list(ARMS)))
