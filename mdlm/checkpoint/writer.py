"""One rank's blocks as safetensors files, in the layout that torch's `HuggingFaceStorageReader` reads."""

import functools
import json
import os
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from mdlm.parallel.shards import LocalShard, Slices


def write(folder: Path, tensors: Mapping[str, LocalShard], rank: int = 0) -> list[Path]:
    """A file has one block of a tensor, so further blocks of a fused parameter go into further files."""
    files: dict[Path, dict[str, tuple[Slices, Tensor]]] = defaultdict(dict)
    for name, held in tensors.items():
        for number, block in enumerate(held.blocks(), 1):
            files[folder / f"shard-{rank + 1:05}{f'-{number}' * (number > 1)}.safetensors"][name] = block
    folder.mkdir(exist_ok=True)
    for file, blocks in files.items():
        _write_file(file, blocks)
    return list(files)


def _write_file(path: Path, blocks: dict[str, tuple[Slices, Tensor]]) -> None:
    """Straight from the tensors. Torch's own writer first copies them all while it holds the GIL, which halts
    the training thread."""
    names = sorted(blocks, key=lambda name: -blocks[name][1].element_size())  # keeps each one aligned
    header, places, end = {}, {}, 0
    for name in names:
        box, tensor = blocks[name]
        span = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _name(tensor.dtype), "shape": tensor.shape, "data_offsets": span}
        places[name] = {"saved_offsets": [side.start for side in box]}
    metadata = {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(places)}
    text = json.dumps({"__metadata__": metadata, **header}).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            if (tensor := blocks[name][1]).numel():
                file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())


@functools.cache
def _name(dtype: torch.dtype) -> str:
    """As safetensors spells it."""
    return safetensors.deserialize(safetensors.torch.save({"": torch.zeros(1, dtype=dtype)}))[0][1]["dtype"]
