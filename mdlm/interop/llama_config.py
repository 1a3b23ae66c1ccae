"""The config.json of a Llama-style model, as the arguments of our `Transformer`.

Where a key is absent, its default is the one that transformers has for that `model_type`.
"""

import math
from pathlib import Path
from typing import Annotated, Any

import pydantic

from mdlm.checkpoint.model import TRANSFORMER
from mdlm.errors import Positive, UserError

_Size = Annotated[int, pydantic.Field(gt=0, le=2**24)]

# For each model_type: its defaults, and the keys that it has no use for, with the values that it behaves as.
_PLAIN = {"attention_bias": False, "mlp_bias": False}
_FAMILIES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "llama": ({"max_position_embeddings": 2048}, {"sliding_window": None}),
    "mistral": ({"num_key_value_heads": 8, "max_position_embeddings": 131072}, _PLAIN),
    "qwen2": ({"num_key_value_heads": 32}, _PLAIN | {"attention_bias": True}),
    "qwen3": ({"num_key_value_heads": 32, "head_dim": 128}, {"mlp_bias": False}),
    "seed_oss": (
        {
            "num_key_value_heads": 8,
            "head_dim": 128,
            "attention_bias": True,
            "max_position_embeddings": 524288,
        },
        {"sliding_window": None},
    ),
}
# Keys that change the function, and the values with which they do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
    "auto_map": ({},),
    "per_layer_config": ({},),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "truncate": (True,),
}


class _Rope(pydantic.BaseModel):
    rope_theta: float = pydantic.Field(10_000.0, gt=1)
    factor: Positive | None = None
    original_max_position_embeddings: _Size
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_slow: Positive = 1.0
    beta_fast: Positive = 32.0
    attention_factor: Positive | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0


class _Config(pydantic.BaseModel):
    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: int = pydantic.Field(gt=0, le=1024)
    num_attention_heads: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    max_position_embeddings: _Size = 32768
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    sliding_window: _Size | None = 4096
    use_sliding_window: bool = False
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None  # its name before transformers 5


def translate(stored: dict[str, Any], file: Path) -> tuple[dict[str, Any], int, int]:
    """The `model` group, the rows of the embedding, and the context."""
    family = str(stored["model_type"])
    if family not in _FAMILIES:
        raise UserError(
            f"{file} has model_type={family[:40]}, which mdlm does not implement. "
            f"Name a model of one of these types: {', '.join(_FAMILIES)}."
        )
    defaults, fixed = _FAMILIES[family]
    try:
        config = _Config(**defaults | stored | fixed)
        rope = {"original_max_position_embeddings": config.max_position_embeddings}
        rope |= _given(stored, "rope_theta") | _given(config.rope_scaling or config.rope_parameters or {})
        rope |= _given(stored, "original_max_position_embeddings")
        rotary = _Rope(**rope)
    except pydantic.ValidationError as error:
        problems = "; ".join(f"{problem['loc'][0]}: {problem['msg']}" for problem in error.errors())
        raise UserError(f"{file} is damaged ({problems}). Fetch the model again.") from None

    refused = {
        key: value for key, value in _given(stored | rope, *_NEUTRAL).items() if value not in _NEUTRAL[key]
    }
    refused |= {
        key: value for key, value in rope.items() if isinstance(value, dict)
    }  # one for each layer type
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3", "yarn"):
        refused["rope_type"] = kind
    window, context = config.sliding_window, config.max_position_embeddings
    if window and window < context and (family == "mistral" or config.use_sliding_window):
        refused["sliding_window"] = window
    if refused:
        raise UserError(
            f"{file} sets what mdlm does not implement, so the model would compute something else: "
            + ", ".join(f"{key}={str(value)[:60]}" for key, value in refused.items())
            + ". Name a model without that."
        )

    model = {
        "_target_": TRANSFORMER,
        "dim": config.hidden_size,
        "layers": config.num_hidden_layers,
        "heads": config.num_attention_heads,
        "ff_dim": config.intermediate_size,
        "kv_heads": config.num_key_value_heads or config.num_attention_heads,
        "head_dim": config.head_dim or config.hidden_size // config.num_attention_heads,
        "tied_head": config.tie_word_embeddings,
        "rope_theta": rotary.rope_theta,
        "rope_scaling": None if kind == "default" else _scaling(str(kind), rotary, context),
        "norm_eps": config.rms_norm_eps,
        "qk_norm": family == "qwen3",
        "qkv_bias": config.attention_bias,
        "out_bias": {"qwen2": False, "seed_oss": config.attention_out_bias}.get(
            family, config.attention_bias
        ),
        "mlp_bias": config.mlp_bias,
        "shift": True,
    }
    return model, config.vocab_size, context


def _given(values: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Those of `keys`, or of all keys, that are not null."""
    return {key: values[key] for key in keys or values if values.get(key) is not None}


def _scaling(kind: str, rope: _Rope, context: int) -> dict[str, Any]:
    original = rope.original_max_position_embeddings
    factor = rope.factor or context / original
    scaling = {"kind": kind, "factor": factor}
    if kind == "linear":
        return scaling
    scaling["original_context"] = original
    if kind == "llama3":
        return scaling | {"low": rope.low_freq_factor, "high": rope.high_freq_factor}
    growth = 0.1 * math.log(max(factor, 1))
    above, below = (rope.mscale, rope.mscale_all_dim) if rope.mscale and rope.mscale_all_dim else (1, 0)
    gain = rope.attention_factor or (1 + growth * above) / (1 + growth * below)
    return scaling | {"low": rope.beta_slow, "high": rope.beta_fast, "gain": gain}
