"""Named tensors in a folder of safetensors files, read on any layout of devices."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from mdlm.checkpoint import folders
from mdlm.checkpoint.checksums import WEIGHT_FILE
from mdlm.errors import UserError
from mdlm.parallel.shards import LocalShard

Shapes = Mapping[str, tuple[int, ...]]


def weight_files(folder: Path) -> list[Path]:
    """Return the files that are named as ours, so that a copy or an adapter beside them is left alone."""
    files = sorted(folder.glob("*.safetensors"))
    ours = [
        file for file in files if WEIGHT_FILE.fullmatch(file.name) or folders.OUR_FILE.fullmatch(file.name)
    ]
    return ours or files


class _WeightFiles(FileSystem):
    def ls(self, path: Any) -> list[str]:
        return list(map(str, weight_files(Path(path))))


def _reader(folder: Path) -> dcp.HuggingFaceStorageReader:
    reader = dcp.HuggingFaceStorageReader(str(folder))
    reader.fs = _WeightFiles()
    return reader


def stored(folder: Path) -> dict[str, tuple[torch.Size, torch.dtype]]:
    """The shape and dtype of each tensor that `folder` holds completely."""
    try:
        found = _reader(folder).read_metadata().state_dict_metadata
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"The weights in {folder} cannot be read: {error}. Restore them from a copy."
        ) from None
    return {
        name: (tensor.size, tensor.properties.dtype)
        for name, tensor in found.items()
        if isinstance(tensor, dcp.TensorStorageMetadata)
        and sum(math.prod(chunk.sizes) for chunk in tensor.chunks) == math.prod(tensor.size)
    }


def check_fit(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Refuse, by name, unless `folder` holds exactly these tensors."""
    check_shapes(
        folder,
        {name: tuple(shape) for name, (shape, _) in stored(folder).items()},
        {name: tuple(tensor.shape) for name, tensor in tensors.items()},
        "Use the model settings and the tokenizer that they were trained with: see its config.json.",
    )


def check_shapes(folder: Path, shapes: Shapes, wanted: Shapes, fix: str) -> None:
    problems = {
        "missing": [name for name in wanted if name not in shapes],
        "unexpected": [name for name in shapes if name not in wanted],
        "of another shape": [
            f"{name} is {shapes[name]}, not {shape}"
            for name, shape in wanted.items()
            if shapes.get(name, shape) != shape
        ],
    }
    lines = [
        f"\n  {kind}: {'; '.join(names[:4])}" + (f"; and {len(names) - 4} more" if len(names) > 4 else "")
        for kind, names in problems.items()
        if names
    ]
    if lines:
        raise UserError(f"The weights in {folder} do not fit the model.{''.join(lines)}\n{fix}")


def read(folder: Path, tensors: Mapping[str, Tensor | LocalShard]) -> None:
    """Fill `tensors` in place. Each process reads only the blocks that it holds."""
    held = {
        name: each if isinstance(each, LocalShard) else LocalShard.whole(each)
        for name, each in tensors.items()
    }
    with _plain_errors(), torch.no_grad():
        reader = _reader(folder)
        dcp.load({}, storage_reader=reader, planner=_BlockPlanner(held), no_dist=True)


class _BlockPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, held: Mapping[str, LocalShard]) -> None:
        super().__init__()
        self.blocks = {name: list(each.blocks()) for name, each in held.items()}

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata
        found: Any = self.metadata.state_dict_metadata
        items = []
        for name, blocks in self.blocks.items():
            corners = (torch.Size(side.start for side in box) for box, _ in blocks)
            chunks = [
                dcp.ChunkStorageMetadata(at, values.shape)
                for at, (_, values) in zip(corners, blocks, strict=True)
            ]
            items += create_read_items_for_chunk_list(name, found[name], chunks)
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: Any) -> Tensor:
        return self.blocks[index.fqn][index.index][1]


def stream(folder: Path, bytes_at_once: int) -> Iterator[tuple[str, Tensor]]:
    """Every tensor whole, read a group at a time, since each reading parses the headers of all files."""
    group: dict[str, Tensor] = {}
    found = stored(folder)
    for count, (name, (shape, dtype)) in enumerate(found.items(), start=1):
        group[name] = torch.empty(shape, dtype=dtype)
        if count == len(found) or sum(tensor.nbytes for tensor in group.values()) >= bytes_at_once:
            read(folder, group)
            yield from ((name, group.pop(name)) for name in list(group))


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raise the first rank's own exception, which torch wraps in one that is not even an `Exception`."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        yield
    except dcp.CheckpointException as wrapped:
        raise next(iter(wrapped.failures.values()))[0] from None
