"""Join noise bands that were trained apart. Each band computes exactly what it did in its own checkpoint.

  torchdiff-merge --checkpoints checkpoints/model_block_{0,1,2}_step_2500.safetensors
  torchdiff-merge --checkpoints checkpoints/block_{0,1,2} --output merged.safetensors

A checkpoint gives the band that it trained. Those that trained all bands fill the free ones, in order.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from mdlm.checkpoint.loading import load_model
from mdlm.compat.checkpoints import Checkpoint, find
from mdlm.compat.cli import COUNT, Parser, exit_on_error
from mdlm.core.outputs import claim, write_whole
from mdlm.errors import UserError
from mdlm.interop.torchdiff import Settings, to_theirs
from mdlm.interop.torchdiff_files import CONFIG, MERGED, SIZES

log = logging.getLogger("mdlm.compat.merge")


def merge(arguments: list[str] | None = None) -> None:
    parser = Parser("torchdiff-merge", __doc__)
    add = parser.add_argument
    add("--checkpoints", nargs="+", required=True, metavar="PATH", help="TorchDiff's or mdlm's, one a band")
    add("--output", default="./merged_model.safetensors", metavar="FILE", help="(%(default)s)")
    add("--diff_blocks_num", type=COUNT, metavar="N", help="checked against the checkpoints")
    add("--config", type=Path, metavar="FILE", help="a config.json to use, and to copy beside the output")
    flags = parser.parse_args(arguments)
    if not flags.output.endswith(".safetensors"):
        raise UserError(f"--output {flags.output} must end in .safetensors, by which it is known. Rename it.")
    output = claim(flags.output, "--output", mark=MERGED.encode())
    assert output
    given = [find(name) for name in flags.checkpoints]
    given[0].check_sizes(flags)
    sources = _by_band(given)
    settings = _settings(given[0], flags.config)
    copy = output.with_name(CONFIG)
    if flags.config and copy.exists() and copy.read_bytes() != flags.config.read_bytes():
        raise UserError(f"--config would replace {copy}. Name an --output in another folder.")
    write_whole(output, safetensors.torch.save(_joined(sources), {MERGED: settings}))
    if flags.config:
        write_whole(copy, flags.config.read_bytes())
    for band, source in enumerate(sources):
        log.info(f"band {band}: {source.path}, step {source.config.step:,}")
    log.info(f"Wrote {output}")


def _settings(first: Checkpoint, config: Path | None) -> str:
    model = first.config.model
    if config:
        settings = Settings.read(config)
        settings.check(model, first.path)
        return settings.model_dump_json()
    return Settings(
        rope_theta=model["rope_theta"],
        rms_eps=model["norm_eps"],
        max_position_embeddings=first.config.context,
        mask_token_id=first.config.mask_id,
        canvas_size=first.canvas_size,
        frozen_emb=not model["train_embedding"],
    ).model_dump_json()


def _architecture(checkpoint: Checkpoint) -> dict[str, Any]:
    sizes = {key: checkpoint.config.model[key] for key in (*SIZES.values(), "rope_theta", "norm_eps")}
    return sizes | {"vocabulary": checkpoint.config.vocabulary, "canvas_size": checkpoint.canvas_size}


def _by_band(given: Sequence[Checkpoint]) -> list[Checkpoint]:
    bands = range(given[0].config.model["bands"])
    wanted = _architecture(given[0])
    chosen: dict[int, Checkpoint] = {}
    for each in sorted(given, key=lambda each: each.config.model["train_band"] == "all"):
        for key, value in _architecture(each).items():
            if value != wanted[key]:
                raise UserError(f"{each.path} has {key} {value}, not {wanted[key]}. Merge one architecture.")
        band = each.config.model["train_band"]
        if band == "all":
            band = next((free for free in bands if free not in chosen), 0)
        if band in chosen:
            raise UserError(
                f"{chosen[band].path} and {each.path} would both give band {band}. Leave one out."
            )
        chosen[band] = each
    if missing := [str(band) for band in bands if band not in chosen]:
        raise UserError(
            f"No checkpoint gives band {', '.join(missing)}, which would stay untrained. Name one for each band; "
            "one that trained all bands may be named several times."
        )
    return [chosen[band] for band in bands]


def _joined(sources: Sequence[Checkpoint]) -> dict[str, Tensor]:
    """Return the merged tensors under TorchDiff 0.1.74's names. Embeddings that differ are all kept."""
    joined: dict[str, Tensor] = {}
    for band, source in enumerate(sources):
        theirs = to_theirs(load_model(source.folder).model.state_dict(), source.config.model)
        own = {name: tensor for name, tensor in theirs.items() if name.startswith(f"blocks.{band}.")}
        for name in ("token_emb", "t_w1", "t_w2", "final_norm"):
            copy = f"{name}.{band}.weight"
            own[copy] = theirs[copy if copy in theirs else f"{name}.weight"]
        joined |= {name: tensor.contiguous().clone() for name, tensor in own.items()}
    embeddings = [f"token_emb.{band}.weight" for band in range(len(sources))]
    if all(joined[name].equal(joined[embeddings[0]]) for name in embeddings):
        joined["token_emb.weight"] = joined[embeddings[0]]
        return {name: tensor for name, tensor in joined.items() if name not in embeddings}
    log.info("The embeddings were trained apart, so each band keeps its own.")
    return joined


def main() -> None:
    with exit_on_error():
        merge()


if __name__ == "__main__":
    main()
