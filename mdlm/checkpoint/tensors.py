"""Named tensors in a folder of safetensors files, written and read on any layout of devices."""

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

from mdlm.checkpoint.writer import ShardWriter
from mdlm.errors import UserError

Shapes = Mapping[str, tuple[int, ...]]


def stored(folder: Path) -> dict[str, tuple[torch.Size, torch.dtype]]:
    """The shape and dtype of each tensor that `folder` holds completely."""
    try:
        found = dcp.HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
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


def read(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Fill `tensors` in place. Each process reads only the slices that it holds."""
    with _plain_errors(), torch.no_grad():
        state = {name: tensor.detach() for name, tensor in tensors.items()}
        dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)


def stream(folder: Path, bytes_at_once: int) -> Iterator[tuple[str, Tensor]]:
    """Every tensor whole, read a group at a time, since each reading parses the headers of all files."""
    group: dict[str, Tensor] = {}
    found = stored(folder)
    for count, (name, (shape, dtype)) in enumerate(found.items(), start=1):
        group[name] = torch.empty(shape, dtype=dtype)
        if count == len(found) or sum(tensor.nbytes for tensor in group.values()) >= bytes_at_once:
            read(folder, group)
            yield from ((name, group.pop(name)) for name in list(group))


def write(folder: Path, tensors: Mapping[str, Tensor], group: Any = None) -> None:
    """Every rank of `group` calls this, and writes the slices that it holds."""
    writer = ShardWriter(folder, group.rank() if group else 0)
    with _plain_errors():
        dcp.save(dict(tensors), storage_writer=writer, process_group=group, no_dist=group is None)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raise the first rank's own exception, which torch wraps in one that is not even an `Exception`."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        yield
    except dcp.CheckpointException as wrapped:
        raise next(iter(wrapped.failures.values()))[0] from None
