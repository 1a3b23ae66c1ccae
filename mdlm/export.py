"""Write a model for release: safetensors, config, tokenizer, a model card, and code for transformers.

  mdlm export checkpoint=runs/demo output=release/
  mdlm export checkpoint=runs/demo/checkpoints/step_00001000 output=release/ dtype=bfloat16
  mdlm export checkpoint=runs/llada output=release/ layout=original
  mdlm export checkpoint=runs/lora output=adapter/ merge=false

checkpoint  a run folder, a checkpoint's folder, a model's folder or a Hub repo
output      a new or empty folder, or an earlier export, which is replaced
dtype       float32 (default), bfloat16 or float16
layout      mdlm, or original for the tensor names and config.json of the model that it was imported from
merge       true (default) merges an adapter into its base; false writes it alone, in PEFT's format
base        where an adapter's base is now, if it has moved

The folder loads with checkpoint= and init_from=, and also with transformers'
AutoModelForMaskedLM.from_pretrained(FOLDER, trust_remote_code=True). See docs/export.md.
"""

from typing import Literal

from mdlm.config.command import Config, run
from mdlm.config.instantiate import checked
from mdlm.core import outputs
from mdlm.core.hub_client import on_disk


def export(
    checkpoint: str,
    output: str,
    dtype: Literal["float32", "bfloat16", "float16"],
    layout: Literal["auto", "mdlm", "original"] = "auto",
    merge: bool = True,
    base: str | None = None,
) -> None:
    on_disk(checkpoint)
    folder = outputs.writable_folder(output, "output")
    from mdlm.interop.release import export_model  # only now, so that a mistake does not wait for torch

    export_model(checkpoint, folder, dtype, layout, merge, base)


def main(config: Config) -> None:
    export(**checked(export, config))


if __name__ == "__main__":
    run("export", main, __doc__, literal=["checkpoint", "output", "base"])
