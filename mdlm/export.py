"""Write a model for release: safetensors, config, tokenizer, a model card, and code for transformers.

  mdlm export checkpoint=runs/demo output=release/
  mdlm export checkpoint=runs/demo/checkpoints/step_00001000 output=release/ dtype=bfloat16

checkpoint  a run folder, a checkpoint's folder, a model's folder or a Hub repo
output      a new or empty folder, or an earlier export, which is replaced
dtype       float32 (default), bfloat16 or float16

The folder loads with checkpoint= and init_from=, and the default architecture also with transformers'
AutoModel.from_pretrained(FOLDER, trust_remote_code=True). See docs/pretrained.md.
"""

import logging
from typing import Literal

from mdlm.config.command import Config, run
from mdlm.config.instantiate import checked
from mdlm.core import outputs
from mdlm.core.hub_client import on_disk

log = logging.getLogger("mdlm.export")


def export(checkpoint: str, output: str, dtype: Literal["float32", "bfloat16", "float16"]) -> None:
    on_disk(checkpoint)
    folder = outputs.writable_folder(output, "output")
    import torch

    from mdlm.checkpoint.model import ModelConfig
    from mdlm.checkpoint.tensors import weight_files
    from mdlm.interop.card import unfinished
    from mdlm.interop.history import History
    from mdlm.interop.locate import locate
    from mdlm.interop.release import CARD, check_output, not_portable, write_release

    check_output(folder)  # before a download or a conversion
    source = locate(checkpoint)
    write_release(source, folder, getattr(torch, dtype))
    config = ModelConfig.read(source)
    if planned_steps := History.read(folder).planned_steps:
        log.warning(f"{unfinished(config.step, planned_steps)} Its card says so.")
    if obstacle := not_portable(config):
        log.warning(f"The code for transformers does not know {obstacle}, so this export loads only in mdlm.")
    size = sum(file.stat().st_size for file in weight_files(folder))
    log.info(
        f"Wrote {source} to {folder}: {size / 1e6:,.1f} MB in {dtype}. Read its {CARD} before you publish it."
    )


def main(config: Config) -> None:
    export(**checked(export, config))


if __name__ == "__main__":
    run("export", main, __doc__, literal=["checkpoint", "output"])
