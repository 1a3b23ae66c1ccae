"""TorchDiff's sampler: translates its flags into an mdlm command, prints that, and runs it.

  torchdiff-sample --checkpoint checkpoints/model_step_2500.safetensors --prompt "The moon"
  torchdiff-sample --checkpoint merged_model.safetensors --steps_per_canvas 20 seed=1

Sizes come from the checkpoint, and flags that give them are checked against it.
"""

import logging
import math
from functools import partial

from mdlm.compat.checkpoints import find
from mdlm.compat.cli import (
    CANVAS,
    COUNT,
    NATURAL,
    REAL,
    Command,
    Keys,
    Parser,
    add_flag,
    add_model_flags,
    exit_on_error,
)
from mdlm.interop.torchdiff_files import SMOLLM2, VOCAB_SIZE

log = logging.getLogger("mdlm.compat.sample")


def translate(arguments: list[str] | None = None) -> Command:
    parser = Parser("torchdiff-sample", __doc__)
    parser.add_argument("--checkpoint", required=True, help="a weights file, a folder or a Hub repo")
    add = partial(add_flag, parser)
    add("prompt", "Once upon a time", str, "the text to continue")
    add("interactive", False, bool, "read prompts from the terminal")
    add("max_new_tokens", 100, COUNT, "the length of a sample")
    add("steps_per_canvas", 6, COUNT, "forward passes for each canvas")
    add("temperature", 0.8, REAL, "0: greedy")
    add("top_k", 50, NATURAL, "0: all tokens")
    add("tokenizer", None, str, f"the checkpoint's, else {SMOLLM2}")
    add_model_flags(parser)
    flags, typed = parser.flags_and_keys(arguments)

    stored = find(flags.checkpoint)
    stored.check_sizes(flags)
    trained = stored.canvas_size
    length = flags.max_new_tokens
    canvas = (trained or CANVAS) if flags.canvas_size is None else flags.canvas_size or length
    if canvas > trained > 0:
        log.warning(f"The model was trained on canvases of {trained} tokens, so it fills no more at a time.")
        canvas = trained
    lacks_tokenizer = not stored.config.has_tokenizer and stored.config.vocab_size == VOCAB_SIZE
    keys: Keys = {
        "checkpoint": stored.path,
        "tokenizer": flags.tokenizer or (SMOLLM2 if lacks_tokenizer else None),
        **({"interactive": True} if flags.interactive else {"prompt": flags.prompt}),
        "length": length,
        "sampler": "confidence",
        "sampler.block_size": canvas,
        "sampler.pace.steps": math.ceil(length * flags.steps_per_canvas / canvas),
        "sampler.temperature": flags.temperature,
        "sampler.top_k": flags.top_k or None,
    }
    return Command("sample", keys | typed)


def main() -> None:
    with exit_on_error():
        translate().run()


if __name__ == "__main__":
    main()
