"""Import SmolLM2-135M, adapt it briefly, export it, and compare with transformers before and after.

python experiments/adaptation/run.py TEXT     about six minutes on one core; starting it again continues it
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import transformers

import mdlm
from mdlm.config.command import compose
from mdlm.diffusion import WholeRow
from mdlm.evals.validation import Validation
from mdlm.lm import LanguageModel
from mdlm.parallel.world import DistContext
from mdlm.tracking import read_metrics
from mdlm.training.resolve import resolve
from mdlm.training.spec import make_spec

MODEL = "HuggingFaceTB/SmolLM2-135M"
HOME = Path(__file__).parent
KEYS = f"""init_from={MODEL} optimizer=adamw optimizer.lr=2e-4 lr_schedule.warmup_steps=8 trainer.steps=80
    trainer.batch_size=4 trainer.seq_len=64 trainer.log_every=1 trainer.eval_every=10 trainer.eval_tokens=1024
    trainer.eval_draws=2 trainer.prompts=[] save.best=false hardware=cpu hardware.precision=fp32
    hardware.compile=false""".split()


def command(name, *keys):
    subprocess.run([sys.executable, "-m", f"mdlm.{name}", *keys], check=True)


def distance(ours, theirs):
    return {
        "largest_difference": (ours - theirs).abs().max().item(),
        "largest_logit": ours.abs().max().item(),
    }


def plot(results):
    steps, bound, error = (
        np.array([row[key] for row in results["curve"]]) for key in ("step", "nelbo", "stderr")
    )
    figure, axes = plt.subplots(figsize=(6.4, 4), layout="constrained")
    axes.fill_between(steps, bound - error, bound + error, alpha=0.2, linewidth=0)
    axes.plot(steps, bound, marker="o", label="diffusion bound, ± 1 standard error")
    axes.axhline(results["unigram"], color="grey", linestyle=":", label="token frequencies alone")
    axes.axhline(
        results["causal"], color="black", linestyle="--", label="the causal model, before adaptation"
    )
    axes.set(
        xlabel="step (256 tokens each)", ylabel="validation, nats a token", title="SmolLM2-135M adapting"
    )
    axes.legend(frameon=False)
    figure.savefig(HOME / "curve.png", dpi=110)


@torch.no_grad()
def measure(keys, run_dir):
    spec = make_spec(resolve(compose("train", keys), keys).config)
    trainer = spec.trainer
    corpus = spec.corpus

    def validation(lm):
        estimator = lm.estimator(trainer.eval_draws, seed=0)
        world = DistContext(torch.device("cpu"))
        return Validation(estimator, corpus.validation, trainer.seq_len, trainer.eval_tokens, 8, world)

    causal = mdlm.load(MODEL, "cpu")
    held_out = validation(causal).rows.tokens
    ids = torch.from_numpy(held_out[:4])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    results = {"import": distance(causal.logits(ids)[:, 1:], theirs(ids).logits[:, :-1])}

    ids = ids.where(torch.arange(ids.shape[1]) % 3 > 0, causal.mask_id)
    theirs = transformers.AutoModel.from_pretrained(run_dir / "release", trust_remote_code=True)
    results["export"] = distance(mdlm.load(run_dir, "cpu").logits(ids), theirs(ids).logits)

    (source,) = corpus.sources.values()
    trained = source.ordered(np.arange(source.count(trainer.seq_len) - 1), trainer.seq_len).tokens
    counts = np.bincount(trained.ravel(), minlength=causal.vocab_size) + 0.5
    results["unigram"] = float(-np.log(counts / counts.sum())[held_out].mean())
    results["causal"] = validation(causal)()["val/nelbo"]
    opened = LanguageModel(causal.model, WholeRow(), causal.tokenizer, trainer.seq_len)
    results["curve"] = [
        {"step": record["step"], "nelbo": record["val/nelbo"], "stderr": record["val/nelbo_stderr"]}
        for record in [{"step": 0, **validation(opened)()}, *read_metrics(run_dir)]
        if "val/nelbo" in record
    ]
    return results | {"versions": {"torch": torch.__version__, "transformers": transformers.__version__}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="English text, as data.path takes it")
    parser.add_argument("--run-dir", type=Path, default=Path("runs/adaptation"))
    options = parser.parse_args()
    keys = [*KEYS, f"data.path={options.text}", f"run_dir={options.run_dir}"]
    command("train", *keys)
    command("export", f"checkpoint={options.run_dir}", f"output={options.run_dir / 'release'}")
    results = measure(keys, options.run_dir)
    (HOME / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    plot(results)
