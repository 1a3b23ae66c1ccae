"""The families of Hugging Face models that mdlm imports, as tables of config keys and tensor names."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pydantic

from mdlm.checkpoint.model import TRANSFORMER
from mdlm.core.outputs import invalid_keys
from mdlm.errors import Positive, UserError

_LLAMA_MODULES = {
    "embedding": ["embed_tokens"],
    "layers.{}.attention_norm": ["layers.{}.input_layernorm"],
    "layers.{}.attention.qkv": [f"layers.{{}}.self_attn.{part}_proj" for part in "qkv"],
    "layers.{}.attention.query_norm": ["layers.{}.self_attn.q_norm"],
    "layers.{}.attention.key_norm": ["layers.{}.self_attn.k_norm"],
    "layers.{}.attention.out": ["layers.{}.self_attn.o_proj"],
    "layers.{}.mlp_norm": ["layers.{}.post_attention_layernorm"],
    "layers.{}.mlp.gate_up": ["layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"],
    "layers.{}.mlp.down": ["layers.{}.mlp.down_proj"],
    "norm": ["norm"],
    "output": ["lm_head"],
}


@dataclass(frozen=True)
class Family:
    """How one `model_type` maps onto `Transformer`. Config keys are spelt as in `_Config`."""

    defaults: dict[str, Any]  # what transformers assumes for keys that config.json lacks
    fixed: dict[str, Any]  # keys that the family ignores, with the values that it behaves as
    options: dict[str, Any] = field(default_factory=dict)  # arguments of `Transformer` that it always has
    # Each of our modules, and those of theirs that are fused into it, without the leading `model.`
    modules: Mapping[str, list[str]] = field(default_factory=_LLAMA_MODULES.copy)


FAMILIES = {
    "llama": Family(
        defaults={"max_position_embeddings": 2048},
        fixed={"attention_out_bias": None, "use_sliding_window": False},
    ),
    "mistral": Family(
        defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072},
        fixed={
            "attention_bias": False,
            "attention_out_bias": False,
            "mlp_bias": False,
            "use_sliding_window": True,
        },
    ),
    "qwen2": Family(
        defaults={"num_key_value_heads": 32},
        fixed={"attention_bias": True, "attention_out_bias": False, "mlp_bias": False},
    ),
    "qwen3": Family(
        defaults={"num_key_value_heads": 32, "head_dim": 128},
        fixed={"attention_out_bias": None, "mlp_bias": False},
        options={"qk_norm": True},
    ),
    "seed_oss": Family(
        defaults={
            "num_key_value_heads": 8,
            "head_dim": 128,
            "attention_bias": True,
            "max_position_embeddings": 524288,
        },
        fixed={"use_sliding_window": False},
    ),
}

# Keys that change what a model computes, and the values of theirs that mdlm implements
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
    "auto_map": ({},),
    "per_layer_config": ({},),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "rope_type": ("default", "linear", "llama3", "yarn"),
    "is_causal": (True,),
    "truncate": (True,),
}
_Size = Annotated[int, pydantic.Field(gt=0, le=2**24)]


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
    attention_out_bias: bool | None = False  # None follows attention_bias
    mlp_bias: bool = False
    sliding_window: _Size | None = 4096
    use_sliding_window: bool = False
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None  # its name before transformers 5


class _Rope(pydantic.BaseModel):
    rope_type: str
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


class Architecture(NamedTuple):
    model: dict[str, Any]  # the `model` group
    modules: Mapping[str, list[str]]
    embedding_rows: int  # with any padding past the tokenizer's ids
    context: int


def translate(stored: dict[str, Any], file: Path) -> Architecture:
    """Return the architecture that `stored`, the content of a config.json, describes."""
    name = str(stored["model_type"])
    if name not in FAMILIES:
        raise UserError(
            f"{file} has model_type={name[:40]}, which mdlm does not implement. "
            f"Name a model of one of these types: {', '.join(FAMILIES)}."
        )
    family = FAMILIES[name]
    try:
        config = _Config(**family.defaults | stored | family.fixed)
        rope_keys = _rope_keys(stored, config)
        rope = _Rope(**rope_keys)
    except pydantic.ValidationError as error:
        raise UserError(f"{file} is damaged ({invalid_keys(error)}). Fetch the model again.") from None
    if unsupported := _unsupported(stored, rope_keys, config):
        listed = ", ".join(f"{key}={str(value)[:60]}" for key, value in unsupported.items())
        raise UserError(
            f"{file} sets what mdlm does not implement, so the model would compute something else: {listed}. "
            "Name a model without that."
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
        "rope_theta": rope.rope_theta,
        "rope_scaling": _rope_scaling(rope, config.max_position_embeddings),
        "norm_eps": config.rms_norm_eps,
        "qk_norm": False,
        "qkv_bias": config.attention_bias,
        "out_bias": config.attention_bias if config.attention_out_bias is None else config.attention_out_bias,
        "mlp_bias": config.mlp_bias,
        "shift": True,
    }
    return Architecture(
        model | family.options, family.modules, config.vocab_size, config.max_position_embeddings
    )


def _rope_keys(stored: dict[str, Any], config: _Config) -> dict[str, Any]:
    """Collect RoPE's keys from all the places that transformers has kept them in. A later place wins."""
    nested = config.rope_scaling or config.rope_parameters or {}
    places = [
        {"rope_type": "default", "original_max_position_embeddings": config.max_position_embeddings},
        {"rope_type": nested.get("type"), "rope_theta": stored.get("rope_theta")},
        nested,
        {"original_max_position_embeddings": stored.get("original_max_position_embeddings")},
    ]
    return {key: value for place in places for key, value in place.items() if value is not None}


def _unsupported(stored: dict[str, Any], rope_keys: dict[str, Any], config: _Config) -> dict[str, Any]:
    given = stored | rope_keys
    found = {key: given[key] for key, values in _SUPPORTED.items() if given.get(key) not in (None, *values)}
    found |= {key: value for key, value in rope_keys.items() if isinstance(value, dict)}  # RoPE by layer type
    window = config.sliding_window
    if config.use_sliding_window and window and window < config.max_position_embeddings:
        found["sliding_window"] = window
    return found


def _rope_scaling(rope: _Rope, context: int) -> dict[str, Any] | None:
    if rope.rope_type == "default":
        return None
    factor = rope.factor or context / rope.original_max_position_embeddings
    scaling = {"kind": rope.rope_type, "factor": factor}
    if rope.rope_type == "linear":
        return scaling
    scaling["original_context"] = rope.original_max_position_embeddings
    if rope.rope_type == "llama3":
        return scaling | {"low": rope.low_freq_factor, "high": rope.high_freq_factor}
    growth = 0.1 * math.log(max(factor, 1))  # YaRN's attention temperature, arXiv 2309.00071
    gain = 1 + growth
    if rope.mscale and rope.mscale_all_dim:
        gain = (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return scaling | {"low": rope.beta_slow, "high": rope.beta_fast, "gain": rope.attention_factor or gain}
