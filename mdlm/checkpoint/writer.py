"""One rank's slices as a safetensors file, in the layout that torch's `HuggingFaceStorageReader` reads."""

import functools
import json
import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.futures import Future


def shard_name(rank: int) -> str:
    return f"shard-{rank + 1:05}.safetensors"


class ShardWriter(dcp.HuggingFaceStorageWriter):
    """Writes straight from the tensors.

    Torch's own writer first copies them all while it holds the GIL, which halts the training thread.
    """

    def __init__(self, folder: Path, rank: int) -> None:
        super().__init__(str(folder), save_distributed=True)
        self.file = folder / shard_name(rank)

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[list[Any]]:
        slices: list[tuple[Any, Any]] = [(item, planner.resolve_data(item)) for item in plan.items]
        slices.sort(key=lambda pair: -pair[1].element_size())  # keeps each one aligned
        header, places, end = {}, {}, 0
        for item, tensor in slices:
            span = [end, end := end + tensor.nbytes]
            header[item.index.fqn] = {
                "dtype": _name(tensor.dtype),
                "shape": tensor.shape,
                "data_offsets": span,
            }
            places[item.index.fqn] = {"saved_offsets": item.tensor_data.chunk.offsets}
        metadata = {"format": "pt", "DCP_VERSION": "1.0", "DCP_SHARDING_INFO": json.dumps(places)}
        text = json.dumps({"__metadata__": metadata, **header}).encode()
        text += b" " * (-len(text) % 8)
        with self.file.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for _, tensor in slices:
                if tensor.numel():
                    file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy())
            file.flush()
            os.fsync(file.fileno())
        done: Future[list[Any]] = Future()
        done.set_result([])
        return done


@functools.cache
def _name(dtype: torch.dtype) -> str:
    """As safetensors spells it."""
    return safetensors.deserialize(safetensors.torch.save({"": torch.zeros(1, dtype=dtype)}))[0][1]["dtype"]
