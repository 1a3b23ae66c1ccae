"""Named tensors in a folder of safetensors files. Any layout of devices can write them, and any other read them."""

import functools
import json
import math
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from mdlm.checkpoint.checksums import WEIGHT_FILE
from mdlm.checkpoint.folders import OUR_FILE
from mdlm.errors import UserError
from mdlm.parallel.shards import LocalShard

FETCH_AGAIN = "Copy or fetch the model again; in a Git clone, run `git lfs pull`."

Shapes = Mapping[str, tuple[int, ...]]


def write_file(path: Path, tensors: Mapping[str, Tensor], **metadata: str) -> None:
    """Write one safetensors file straight from the tensors' memory.

    The library's writer first copies them all while it holds the GIL, which would halt the training thread.
    """
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))  # keeps each one aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset + tensor.nbytes]
        header[name] = {"dtype": _dtype_name(tensor.dtype), "shape": tensor.shape, "data_offsets": span}
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            if tensors[name].numel():
                file.write(tensors[name].cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())


def write_shards(folder: Path, shards: Mapping[str, LocalShard], rank: int) -> list[Path]:
    """Write one rank's blocks with their offsets, as torch's `HuggingFaceStorageReader` reads them.

    A file holds one block of a tensor, so further blocks of a fused parameter go into further files.
    """
    blocks: dict[Path, dict[str, Tensor]] = defaultdict(dict)
    offsets: dict[Path, dict[str, Any]] = defaultdict(dict)
    for name, shard in shards.items():
        for number, (slices, block) in enumerate(shard.blocks(), 1):
            suffix = "" if number == 1 else f"-{number}"
            file = folder / f"shard-{rank + 1:05}{suffix}.safetensors"
            blocks[file][name] = block
            offsets[file][name] = {"saved_offsets": [side.start for side in slices]}
    folder.mkdir(exist_ok=True)
    for file in blocks:
        write_file(file, blocks[file], DCP_VERSION="1.0", DCP_SHARDING_INFO=json.dumps(offsets[file]))
    return list(blocks)


def weight_files(folder: Path) -> list[Path]:
    """Return the files that are named as ours, so that a copy or an adapter beside them is left alone."""
    files = sorted(folder.glob("*.safetensors"))
    ours = [file for file in files if WEIGHT_FILE.fullmatch(file.name) or OUR_FILE.fullmatch(file.name)]
    return ours or files


def stored(folder: Path) -> dict[str, tuple[torch.Size, torch.dtype]]:
    """Return the shape and dtype of each tensor that `folder` holds completely."""
    if not weight_files(folder):
        raise UserError(f"{folder} holds no weights: it has no .safetensors file. {FETCH_AGAIN}")
    try:
        found = _reader(folder).read_metadata().state_dict_metadata
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"The weights in {folder} cannot be read: {error}. {FETCH_AGAIN}") from None
    return {
        name: (tensor.size, tensor.properties.dtype)
        for name, tensor in found.items()
        if isinstance(tensor, dcp.TensorStorageMetadata)
        and sum(math.prod(chunk.sizes) for chunk in tensor.chunks) == math.prod(tensor.size)
    }


def check_fit(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Refuse `folder` unless it holds exactly these tensors."""
    check_shapes(
        folder,
        {name: tuple(shape) for name, (shape, _) in stored(folder).items()},
        shapes_of(tensors),
        "Use the model settings and the tokenizer that they were trained with: see its config.json.",
    )


def shapes_of(tensors: Mapping[str, Tensor]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def check_shapes(source: Path, found: Shapes, wanted: Shapes, fix: str) -> None:
    problems = {
        "missing": [name for name in wanted if name not in found],
        "unexpected": [name for name in found if name not in wanted],
        "of another shape": [
            f"{name} is {found[name]}, not {shape}"
            for name, shape in wanted.items()
            if found.get(name, shape) != shape
        ],
    }
    listed = ""
    for kind, names in problems.items():
        if names:
            more = f"; and {len(names) - 4} more" if len(names) > 4 else ""
            listed += f"\n  {kind}: {'; '.join(names[:4])}{more}"
    if listed:
        raise UserError(f"The weights in {source} do not fit the model.{listed}\n{fix}")


@torch.no_grad()
def read(folder: Path, tensors: Mapping[str, Tensor | LocalShard]) -> None:
    """Fill `tensors` in place. Each process reads only the blocks that it holds."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        dcp.load({}, storage_reader=_reader(folder), planner=_BlockPlanner(tensors), no_dist=True)
    except dcp.CheckpointException as wrapped:  # which is not even an `Exception`
        raise next(iter(wrapped.failures.values()))[0] from None


def stream(folder: Path, bytes_at_once: int) -> Iterator[tuple[str, Tensor]]:
    """Yield every tensor whole. They are read in groups, since each read parses the headers of all files."""
    group: dict[str, Tensor] = {}
    found = stored(folder)
    for count, (name, (shape, dtype)) in enumerate(found.items(), start=1):
        group[name] = torch.empty(shape, dtype=dtype)
        if count == len(found) or sum(tensor.nbytes for tensor in group.values()) >= bytes_at_once:
            read(folder, group)
            yield from ((name, group.pop(name)) for name in list(group))


class _BlockPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, tensors: Mapping[str, Tensor | LocalShard]) -> None:
        super().__init__()
        self.blocks = {}
        for name, tensor in tensors.items():
            shard = tensor if isinstance(tensor, LocalShard) else LocalShard.whole(tensor)
            self.blocks[name] = list(shard.blocks())

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata
        found: Any = self.metadata.state_dict_metadata
        items = []
        for name, blocks in self.blocks.items():
            chunks = [
                dcp.ChunkStorageMetadata(torch.Size(side.start for side in slices), block.shape)
                for slices, block in blocks
            ]
            items += create_read_items_for_chunk_list(name, found[name], chunks)
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: Any) -> Tensor:
        return self.blocks[index.fqn][index.index][1]


class _WeightFiles(FileSystem):
    def ls(self, path: Any) -> list[str]:
        return list(map(str, weight_files(Path(path))))


def _reader(folder: Path) -> dcp.HuggingFaceStorageReader:
    reader = dcp.HuggingFaceStorageReader(str(folder))
    reader.fs = _WeightFiles()
    return reader


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    """Return the dtype as safetensors spells it."""
    return safetensors.deserialize(safetensors.torch.save({"": torch.zeros(1, dtype=dtype)}))[0][1]["dtype"]
