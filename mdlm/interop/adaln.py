"""Folds the adaptive layer norms of kuleshov-group's MDLM and BD3-LM into plain weights.

Without time conditioning their noise level is always 0, so each shift, scale and gate is a constant.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def folded(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors without any modulation, and with a bias in each norm."""
    weights = {name: tensor.double() for name, tensor in stored.items()}
    weights["vocab_embed.weight"] = weights.pop("vocab_embed.embedding")

    def linear(module: str, x: Tensor) -> Tensor:
        return F.linear(x, weights.pop(f"{module}.weight"), weights.pop(f"{module}.bias"))

    def modulate(norm: str, shift: Tensor, scale: Tensor) -> None:
        weights[f"{norm}.weight"] *= 1 + scale
        weights[f"{norm}.bias"] = shift

    half = weights["sigma_map.mlp.0.weight"].shape[1] // 2
    time = torch.cat([torch.ones(half), torch.zeros(half)]).double()  # the cosines and sines of 0
    condition = F.silu(linear("sigma_map.mlp.2", F.silu(linear("sigma_map.mlp.0", time))))
    for block in [name.removesuffix(".norm1.weight") for name in stored if name.endswith(".norm1.weight")]:
        for_attention, for_mlp = linear(f"{block}.adaLN_modulation", condition).view(2, 3, -1)
        shift, scale, gate = for_attention
        modulate(f"{block}.norm1", shift, scale)
        weights[f"{block}.attn_out.weight"] *= gate[:, None]
        shift, scale, gate = for_mlp
        modulate(f"{block}.norm2", shift, scale)
        weights[f"{block}.mlp.2.weight"] *= gate[:, None]
        weights[f"{block}.mlp.2.bias"] *= gate
    shift, scale = linear("output_layer.adaLN_modulation", condition).chunk(2)
    modulate("output_layer.norm_final", shift, scale)
    return {name: tensor.float() for name, tensor in weights.items()}
