"""Where to start, and at which learning rate: python -m experiments.adaptation.run TEXT CHAT [--only NAME ...]"""

import argparse
import csv
from pathlib import Path

from experiments.runs import train

FOLDER = Path("multirun/adaptation")
EVERY_RUN = """trainer.eval_tokens=12288 trainer.eval_draws=2 trainer.eval_every=null trainer.prompts=[]
    save.every=null hardware=cpu hardware.precision=fp32"""
# Each of the first three takes 2.5e13 FLOPs. LoRA sees the same tokens as the encoder.
ENCODER = "recipe=adapt_laptop data.path={text} trainer.steps=64 hardware.compile=false"
SMOLLM2 = f"{ENCODER} init_from=HuggingFaceTB/SmolLM2-135M trainer.batch_size=4"
SCRATCH = """data.path={text} trainer.tokens=4.2e6 trainer.seq_len=128 model.dim=128 data.vocab_size=1024
    time_sampling=stratified optimizer.spelling_lr_scale=0 optimizer.adamw_lr_scale=1"""
SFT = """recipe=sft init_from={folder}/encoder_4e-05 data.path={chat} optimizer=adamw trainer.steps=45
    trainer.batch_size=8 trainer.seq_len=80 hardware.compile=false"""
ARMS = {
    "encoder": (ENCODER, [1.3e-5, 4e-5, 1.3e-4]),
    "lora": (f"{ENCODER} adapter=lora", [4e-4, 1.3e-3]),
    "smollm2": (SMOLLM2, [1.7e-4, 5e-4]),
    "scratch": (SCRATCH, ["auto"]),
    "sft": (SFT, [4e-5, 1.3e-4]),
}
METRICS = ("tokens", "val/nelbo", "val/nelbo_stderr", "val/bits_per_byte", "perf/peak_memory_bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("chat")
    parser.add_argument("--only", nargs="+", help="train these runs, such as lora_0.0013, and write no table")
    options = parser.parse_args()
    rows = []
    for arm, (keys, rates) in ARMS.items():
        keys = keys.format(text=options.text, chat=options.chat, folder=FOLDER)
        for rate in rates:
            if not options.only or f"{arm}_{rate}" in options.only:
                last = train(FOLDER / f"{arm}_{rate}", f"{keys} {EVERY_RUN} optimizer.lr={rate}")[-1]
                rows.append([arm, rate, *(round(last[name], 4) for name in METRICS)])
    if not options.only:
        with Path(__file__).with_name("results.csv").open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([["start", "learning_rate", *METRICS], *rows])


if __name__ == "__main__":
    main()
