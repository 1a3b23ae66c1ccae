"""TorchDiff's network. It is told the masking rate t through AdaLN, and t picks the stack of layers to run."""

import dataclasses
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import safetensors
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mdlm.diffusion import Factorization, Objective
from mdlm.diffusion.banded import BandedMaskCountSampler, BandedObjective, Bands
from mdlm.errors import Count, Natural, Positive, UserError
from mdlm.models.attention import Cache, Mask, rotary_angles
from mdlm.models.denoiser import Denoiser, ParameterSpec, Role, positions_of
from mdlm.models.layers import Attention, RMSNorm, SwiGLU, head_size
from mdlm.vocabulary import Vocabulary

_EMBEDDING = "model.embed_tokens.weight"  # in a Llama-style model


class TimeEmbedding(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.first = nn.Linear(dim, dim, bias=False)
        self.second = nn.Linear(dim, dim, bias=False)

    def forward(self, time: np.ndarray, device: torch.device) -> Tensor:
        """Embed (batch,) times as (batch, dim). The angles reach 1,000 radians, so they are formed in float64."""
        half, odd = divmod(self.first.in_features, 2)
        angles = 1000 * time[:, None].astype(np.float64) * 10_000 ** (-np.arange(half) / half)
        waves = np.hstack([np.cos(angles), np.sin(angles), np.zeros((len(time), odd))]).astype(np.float32)
        return self.second(F.silu(self.first(torch.from_numpy(waves).to(device, non_blocking=True))))


class ModulatedLayer(nn.Module):
    def __init__(
        self, dim: int, heads: int, head_dim: int, ff_dim: int, eps: float, out_scale: float
    ) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(dim, eps)
        self.mlp_norm = RMSNorm(dim, eps)
        self.attention = Attention(dim, heads, heads, head_dim, eps, out_scale)
        self.mlp = SwiGLU(dim, ff_dim, out_scale)
        self.modulation = nn.Linear(dim, 6 * dim)  # shift, scale and gate for attention, then for the MLP

    def forward(self, x: Tensor, condition: Tensor, cos: Tensor, sin: Tensor, mask: Mask) -> Tensor:
        for_attention, for_mlp = self.modulation(F.silu(condition)).float()[:, None].chunk(2, dim=-1)
        shift, scale, gate = for_attention.chunk(3, dim=-1)
        x = x + gate * self.attention(self.attention_norm(x) * (1 + scale) + shift, cos, sin, mask, None)
        shift, scale, gate = for_mlp.chunk(3, dim=-1)
        return x + gate * self.mlp(self.mlp_norm(x) * (1 + scale) + shift)


class BandedTransformer(Denoiser):
    """conf/model/torchdiff.yaml explains the arguments.

    A band that does not run gets no gradient, so the optimiser leaves it and its state alone.
    """

    reads_time = True

    def __init__(
        self,
        vocabulary: Vocabulary,
        dim: Count,
        bands: Count,
        layers: Count,
        heads: Count,
        head_dim: Count,
        ff_dim: Count,
        rope_theta: Positive = 50_000.0,
        norm_eps: Positive = 1e-6,
        train_band: Natural | Literal["all"] = "all",
        embedding_from: str | None = None,
        train_embedding: bool = True,
        shared_conditioning: bool = True,
        shared_embedding: bool = True,
    ) -> None:
        super().__init__(vocabulary)
        if train_band != "all" and train_band >= bands:
            raise UserError(
                f"model.train_band={train_band} is no band. Choose from 0 to {bands - 1}, or all."
            )
        if train_band != "all" and bands > 1:
            self.load_warning = (
                f"trained only noise band {train_band}. torchdiff-merge joins it to the others."
            )
        self.bands = Bands(bands, None if train_band == "all" else train_band)
        self.dim = dim
        self.heads = heads
        self.head_dim = head_size(dim, heads, head_dim)
        self.rope_theta = rope_theta
        self.embedding_from = embedding_from
        out_scale = 1 / math.sqrt(2 * bands * layers)
        copies = 1 if shared_conditioning else bands
        # Unshared embeddings lie side by side, so that the head is still one matrix.
        self.embedding = nn.Embedding(vocabulary.inputs, dim if shared_embedding else bands * dim)
        self.embedding.requires_grad_(train_embedding)
        self.times = nn.ModuleList(TimeEmbedding(dim) for _ in range(copies))
        self.layers = nn.ModuleList(
            ModulatedLayer(dim, heads, head_dim, ff_dim, norm_eps, out_scale) for _ in range(bands * layers)
        )
        self.norms = nn.ModuleList(RMSNorm(dim, norm_eps) for _ in range(copies))

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Mask = None,
        caches: Sequence[Cache] | None = None,
        time: np.ndarray | None = None,
    ) -> Tensor:
        if time is None or caches:
            raise ValueError("this network needs each sequence's `time`, and can keep no cache")
        positions = positions_of(tokens, positions)
        bands = self.bands.of(time)
        if (bands == bands[0]).all():
            return self._run_band(int(bands[0]), tokens, positions, mask, time)
        assert mask is None or isinstance(mask, Tensor), "a block mask cannot be split by sequence"
        hidden = torch.empty(*tokens.shape, self.embedding.embedding_dim, device=tokens.device)
        for band in np.unique(bands).tolist():
            rows = np.flatnonzero(bands == band).tolist()
            band_mask = None if mask is None else mask.expand(len(tokens), -1, -1, -1)[rows]
            band_positions = positions.expand_as(tokens)[rows]
            hidden[rows] = self._run_band(band, tokens[rows], band_positions, band_mask, time[rows])
        return hidden

    def _run_band(self, band: int, tokens: Tensor, positions: Tensor, mask: Mask, time: np.ndarray) -> Tensor:
        depth = len(self.layers) // self.bands.count
        copy = band % len(self.norms)
        width = self.embedding.embedding_dim
        first = band * self.dim % width  # of the band's columns in the embedding
        cos, sin = rotary_angles(positions, self.head_dim, self.rope_theta)
        condition = self.times[copy](time, tokens.device)
        x = math.sqrt(self.dim) * self.embedding(tokens)[..., first : first + self.dim].float()
        for index in range(band * depth, (band + 1) * depth):
            x = self.layers[index](x, condition, cos, sin, mask)
        x = self.norms[copy](x)
        return x if width == self.dim else F.pad(x, (first, width - first - self.dim))

    def head(self) -> Tensor:
        return self.embedding.weight

    def adapt_objective(self, objective: Objective) -> Objective:
        return BandedObjective(objective, self.bands)

    def mask_count_sampler(
        self, factorization: Factorization, draws: int, seed: int
    ) -> BandedMaskCountSampler:
        return BandedMaskCountSampler(factorization, draws, seed, self.bands)

    def flops_per_token(self, attended: float) -> float:
        attention = 12 * len(self.layers) * self.heads * self.head_dim * attended
        return (self._matrix_flops + attention) / self.bands.count

    def _spec(self, name: str, parameter: Tensor) -> ParameterSpec:
        spec = super()._spec(name, parameter)
        if name.startswith("times."):
            return ParameterSpec(Role.CONDITIONING, spec.shape, std=math.sqrt(2 / self.dim))
        if name.endswith("modulation.weight"):
            return ParameterSpec(Role.CONDITIONING, spec.shape)
        if name.endswith("modulation.bias"):
            return ParameterSpec(Role.VECTOR, spec.shape, given=self._open_gates)
        if name == "embedding.weight" and self.embedding_from:
            return dataclasses.replace(spec, given=self._pretrained_embedding)
        return spec

    def _open_gates(self) -> Tensor:
        return torch.tensor([0.0, 0.0, 1.0] * 2).repeat_interleave(self.dim)

    def _pretrained_embedding(self) -> Tensor:
        embedding = _read_embedding(str(self.embedding_from))
        if embedding.shape != (shape := (self.vocabulary.size, self.dim)):
            raise UserError(
                f"model.embedding_from={self.embedding_from} has an embedding of {tuple(embedding.shape)}, and this "
                f"run's vocabulary and model.dim make {shape}. Use that model's tokenizer and width."
            )
        return embedding.float().tile(self.embedding.embedding_dim // self.dim)


def _read_embedding(name: str) -> Tensor:
    """Return the token embedding of a Llama-style model in a folder or on the Hub."""
    try:
        file = _fetch(name, "model.safetensors")
        if file is None and (index := _fetch(name, "model.safetensors.index.json")):
            file = _fetch(name, json.loads(index.read_bytes())["weight_map"][_EMBEDDING])
        if file is None:
            raise FileNotFoundError
        with safetensors.safe_open(file, "pt") as weights:
            return weights.get_tensor(_EMBEDDING)
    except Exception as error:  # the Hub client raises its HTTP library's errors too, which differ by version
        raise UserError(
            f"model.embedding_from={name} gave no {_EMBEDDING} ({type(error).__name__}). Name a folder or a Hub "
            "model with Llama-style safetensors, and check the connection."
        ) from None


def _fetch(name: str, file: str) -> Path | None:
    if (folder := Path(name).expanduser()).is_dir():
        return folder / file if (folder / file).is_file() else None
    from huggingface_hub import errors, hf_hub_download  # slow to import

    try:
        return Path(hf_hub_download(name, file))
    except errors.RemoteEntryNotFoundError:
        return None
