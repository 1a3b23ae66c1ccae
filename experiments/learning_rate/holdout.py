"""Try a rule, a third of it and three times it, on a text and at a width that the fit never saw.

python -m experiments.learning_rate.holdout corpora/news.jsonl adamw --width 160 --batch-size 16
"""

import argparse
from pathlib import Path

from experiments.learning_rate.fit import RULES
from experiments.learning_rate.sweep import HOME, RUNS, SEQ_LEN, final_nelbo


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("optimizer", choices=RULES)
    parser.add_argument("--width", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--vocab-size", type=int, required=True)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    keys = [f"data.path={options.text}", f"optimizer={options.optimizer}", f"model.dim={options.width}"]
    keys += [
        f"data.vocab_size={options.vocab_size}",
        f"trainer.steps={options.steps}",
        f"trainer.batch_size={options.batch_size}",
        f"trainer.seq_len={SEQ_LEN}",
    ]
    cell = options.width, options.batch_size * SEQ_LEN, options.steps
    for factor in (1, 1 / 3, 3):
        lr = f"{factor * RULES[options.optimizer](*cell):.3g}"
        run_dir = RUNS / f"holdout_{options.text.stem}_{options.optimizer}_{options.width}_{lr}"
        nelbo = final_nelbo(run_dir, [*keys, f"optimizer.lr={lr}"])
        with (HOME / "holdout.csv").open("a") as file:
            print(
                options.optimizer,
                options.text.stem,
                *cell,
                f"{factor:.2f}",
                lr,
                f"{nelbo:.4f}",
                sep=",",
                file=file,
            )


if __name__ == "__main__":
    main()
