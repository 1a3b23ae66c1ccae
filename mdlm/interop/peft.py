"""Writes an adapter as the peft library reads it."""

import json
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from mdlm.checkpoint import tensors
from mdlm.interop.layouts import FamilyLayout, Layout
from mdlm.models import LoRA


def write_adapter(
    folder: Path, factors: Mapping[str, Tensor], adapter: LoRA, layout: Layout, base: str | None
) -> None:
    """`layout` is the base's. The parts of a fused module each get its A, and their own rows of its B."""
    weights = {}
    modules = []
    for ours in [name.removesuffix(".lora_a") for name in factors if name.endswith(".lora_a")]:
        for theirs, rows in layout.modules(ours).items():
            weights[f"base_model.model.{theirs}.lora_A.weight"] = factors[f"{ours}.lora_a"]
            weights[f"base_model.model.{theirs}.lora_B.weight"] = factors[f"{ours}.lora_b"][rows]
            modules.append(theirs)
    tensors.write_file(folder / "adapter_model.safetensors", weights)
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "target_modules": sorted(modules),
        "fan_in_fan_out": isinstance(layout, FamilyLayout) and layout.family.transposed,
        "inference_mode": True,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
