"""Bytes on a device, estimated from the model's widths. The estimates err high; a dry run counts exactly."""

import torch

from mdlm.models import Denoiser, Role
from mdlm.parallel.dims import ParallelDims

BYTES_A_LOGIT = 12  # of a chunk: the logits, their softmax in float32, and their gradient


class MemoryEstimate:
    def __init__(
        self, model: Denoiser, dims: ParallelDims, dtype: torch.dtype, chunk_logits: int, passes_a_stage: int
    ) -> None:
        self.passes_a_stage = passes_a_stage
        self.dims, self.itemsize, self.chunk_logits = dims, dtype.itemsize, chunk_logits
        layers, self.dim = len(model.layers), model.head().shape[1]
        self.layers = len(dims.layers_of(0, layers))  # on the fullest stage
        in_layers = sum(parameter.numel() for parameter in model.layers.parameters())
        self.layer = in_layers / layers / dims.tensor  # weights that a rank computes with
        self.ends = sum(parameter.numel() for parameter in model.parameters()) - in_layers
        matrices = [spec for spec in model.specs().values() if spec.role is Role.HIDDEN]
        self.widths = sum(sum(spec.shape) for spec in matrices) / layers
        self.keys = (
            sum(sum(spec.parts[1:]) for spec in matrices if len(spec.parts) == 3) / layers
        )  # and values

    def fixed(self) -> float:
        """What a rank holds whatever the micro-batch."""
        shards, in_layers = self.dims.shard * self.dims.context, self.layers * self.layer
        state = 16 * (in_layers + self.ends / self.dims.tensor) / shards  # weights, gradients and two moments
        cast = self.itemsize * in_layers if self.dims.ranks == 1 else 16 * self.layer
        return state + cast + 16 * self.ends + BYTES_A_LOGIT * self.chunk_logits

    def deferred(self) -> float:
        """What it adds to keep weights gathered and gradients unreduced."""
        return (4 + self.itemsize) * (self.layers * self.layer + self.ends)

    def per_token(self, recompute: str | int, mask_keys: float = 0) -> float:
        """Activations in eager mode, for each token of a pass. SDPA keeps a dense mask's `mask_keys` as floats."""
        dims, stream = self.dims, 4 * self.dim
        layer = (1.4 * self.itemsize * self.widths + 8 * stream) / dims.spans
        layer += self.itemsize * mask_keys / dims.context
        if dims.tensor > 1:  # the gathered inputs of attention and of the MLP
            layer += 2 * self.itemsize * self.dim / dims.context
        if dims.context > 1:
            layer += 2 * self.itemsize * self.keys / dims.tensor
        kept = (
            1 - 1 / recompute if isinstance(recompute, int) else {"none": 1, "ops": 0.5, "full": 0}[recompute]
        )
        of_pass = self.layers * (kept * layer + stream / dims.spans)
        buffers = 2 * self.passes_a_stage * stream / dims.spans if dims.pipeline > 1 else 0
        return dims.pipeline * (of_pass + buffers) + 2 * layer  # a pass is under way for each stage
