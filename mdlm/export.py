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
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from mdlm.config.command import Config, run
from mdlm.config.instantiate import checked

log = logging.getLogger("mdlm.export")


def export(
    checkpoint: str,
    output: Annotated[str, Field(min_length=1)],
    dtype: Literal["float32", "bfloat16", "float16"],
) -> None:
    import torch

    from mdlm.checkpoint.locate import locate
    from mdlm.checkpoint.release import CARD, write_release

    source, folder = locate(checkpoint), Path(output).expanduser()
    write_release(source, folder, getattr(torch, dtype))
    size = sum(file.stat().st_size for file in folder.glob("model*.safetensors"))
    log.info(
        f"Wrote {source} to {folder}: {size / 1e6:,.1f} MB in {dtype}. Read its {CARD} before you publish it."
    )


def main(config: Config) -> None:
    export(**checked(export, config))


if __name__ == "__main__":
    run("export", main, __doc__, literal=["checkpoint", "output"])
