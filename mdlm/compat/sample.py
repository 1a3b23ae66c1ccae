"""TorchDiff's sampler: translates its flags into an mdlm command, prints that, and runs it.

  torchdiff-sample --checkpoint checkpoints/model_step_2500.safetensors --prompt "The moon"
  torchdiff-sample --checkpoint merged_model.safetensors --steps_per_canvas 20 seed=1

Sizes come from the checkpoint, and flags that give them are checked against it.
"""

import logging

from mdlm.compat.checkpoints import find
from mdlm.compat.command import Command, Keys, Parser, reported
from mdlm.compat.flags import CANVAS, COUNT, NATURAL, REAL, add_model_flags
from mdlm.interop.torchdiff_files import SMOLLM2, VOCAB_SIZE

log = logging.getLogger("mdlm.compat.sample")


def translate(arguments: list[str] | None = None) -> Command:
    parser = Parser("torchdiff-sample", __doc__)
    add = parser.add_argument
    add(
        "--checkpoint",
        required=True,
        metavar="PATH",
        help="TorchDiff's or mdlm's: a file, a folder or a Hub repo",
    )
    add("--prompt", default="Once upon a time", metavar="TEXT", help="(%(default)s)")
    add("--interactive", action="store_true", help="read prompts from the terminal")
    add("--max_new_tokens", type=COUNT, default=100, metavar="N", help="(%(default)s)")
    add("--steps_per_canvas", type=COUNT, default=6, metavar="N", help="(%(default)s)")
    add("--temperature", type=REAL, default=0.8, metavar="X", help="(%(default)s)")
    add("--top_k", type=NATURAL, default=50, metavar="N", help="0: all tokens (%(default)s)")
    add("--tokenizer", metavar="NAME", help=f"the checkpoint's, else {SMOLLM2}")
    add_model_flags(parser)
    flags, typed = parser.flags_and_keys(arguments)

    stored = find(flags.checkpoint)
    stored.check_sizes(flags)
    trained, length = stored.canvas_size, flags.max_new_tokens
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
        "sampler.pace.steps": -(-length * flags.steps_per_canvas // canvas),
        "sampler.temperature": flags.temperature,
        "sampler.top_k": flags.top_k or None,
    }
    return Command("sample", keys | typed)


def main() -> None:
    with reported():
        translate().run()


if __name__ == "__main__":
    main()
