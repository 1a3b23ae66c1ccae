"""From the config.json of a public decoder to our network, by the tables in families.yaml."""

import math
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import yaml

from mdlm.checkpoint.model import TRANSFORMER
from mdlm.core.outputs import invalid_keys
from mdlm.data.decoding import read_text
from mdlm.diffusion import Blocks, Factorization, WholeRow
from mdlm.errors import Count, Natural, Positive, UserError

# Keys that change what a model computes, and the values of theirs that mdlm implements
_SUPPORTED: dict[str, list[Any]] = {
    "hidden_act": ["silu", "swish"],
    "quantization_config": [],
    "num_experts": [],
    "per_layer_config": [{}],
    "partial_rotary_factor": [1],
    "rope_interleaved": [False],
    "rope_type": ["default", "linear", "llama3", "yarn"],
    "truncate": [True],
}
_Size = Annotated[int, pydantic.Field(gt=0, le=2**24)]


class Family(pydantic.BaseModel, extra="forbid"):
    """How one `model_type` maps onto `Transformer`. README.md, beside this file, explains the fields."""

    attention: Literal["causal", "full", "blocks", "either"]
    modules: dict[str, list[str]]
    prefix: str = ""
    transposed: bool = False
    adaln: bool = False
    ignored: list[str] = []
    keys: dict[str, str] = {}
    defaults: dict[str, Any] = {}
    fixed: dict[str, Any] = {}
    requires: dict[str, list[Any]] = {}
    model: dict[str, Any] = {}
    context: Count | None = None
    block_size: Count | None = None
    named_blocks: dict[str, Count] = {}
    mask_token: str | None = None
    mask_id: int | None = None
    tokenizers: dict[int, str] = {}

    def module_names(self, ours: str) -> list[str]:
        """Return the full names of their modules that make up one of ours."""
        layer = "".join(re.findall(r"\d+", ours))
        pattern = re.sub(r"\d+", "N", ours)
        if pattern not in self.modules:
            raise UserError(
                f"This model's family has no place for the module {pattern}. Add it to `modules`."
            )
        return [name.replace(".N.", f".{layer}.") for name in self.modules[pattern]]

    def tensor_names(self, ours: str) -> list[str]:
        module, _, leaf = ours.rpartition(".")
        return [f"{name}.{leaf}" for name in self.module_names(module)]


def families() -> dict[str, Family]:
    """Return our families, and those in the file that $MDLM_FAMILIES names."""
    found: dict[str, Family] = {}
    for file in filter(None, [Path(__file__).with_name("families.yaml"), os.environ.get("MDLM_FAMILIES")]):
        try:
            for name, fields in yaml.safe_load(read_text(Path(file))).items():
                inherited = found[fields.pop("like")].model_dump() if "like" in fields else {}
                found[str(name)] = Family(**inherited | fields)
        except pydantic.ValidationError as error:
            raise UserError(f"The family {name} in {file} is not valid: {invalid_keys(error)}.") from None
        except (yaml.YAMLError, AttributeError, KeyError, TypeError, RecursionError) as error:
            raise UserError(
                f"{file} is not a table of families ({error}). Lay it out as mdlm/interop/families.yaml."
            ) from None
    return found


class _Config(pydantic.BaseModel):
    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size | None = None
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
    mask_token_id: Natural | None = None
    block_size: _Size | None = None
    cross_attn: bool = True  # False: BD3-LM's attention is full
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
    family: Family
    model: dict[str, Any]  # the `model` group
    factorization: Factorization
    embedding_rows: int  # with any padding past the tokenizer's ids
    context: int
    mask_id: int | None  # if the config gives it


def translate(stored: dict[str, Any], file: Path, name: str = "") -> Architecture:
    """Return the architecture that `stored`, the content of a config.json, describes. `name` is the model's."""
    known = families()
    if (family := known.get(str(stored["model_type"]))) is None:
        raise UserError(
            f"{file} has model_type={str(stored['model_type'])[:40]}, which mdlm does not implement. Name a masked "
            f"language model of transformers, or one of these types: {', '.join(known)}. "
            "docs/pretrained.md says how to add a type."
        )
    _refuse(_unsupported(stored, _SUPPORTED | family.requires), file)
    renamed = {ours: stored[theirs] for ours, theirs in family.keys.items() if stored.get(theirs) is not None}
    try:
        config = _Config(**family.defaults | stored | renamed | family.fixed)
        rope_keys = _rope_keys(stored, config)
        rope = _Rope(**rope_keys)
    except pydantic.ValidationError as error:
        raise UserError(f"{file} is damaged ({invalid_keys(error)}). Fetch the model again.") from None
    _refuse(_unsupported(rope_keys, _SUPPORTED), file)
    _refuse(
        {key: value for key, value in rope_keys.items() if isinstance(value, dict)}, file
    )  # by layer type
    window = config.sliding_window
    if config.use_sliding_window and window and window < config.max_position_embeddings:
        _refuse({"sliding_window": window}, file)

    model = {
        "_target_": TRANSFORMER,
        "dim": config.hidden_size,
        "layers": config.num_hidden_layers,
        "heads": config.num_attention_heads,
        "ff_dim": config.intermediate_size or 4 * config.hidden_size,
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
        "shift": False,
    } | family.model
    if model["rope_theta"] is None:
        model["learned_positions"] = config.max_position_embeddings
    context = min(config.max_position_embeddings, family.context or config.max_position_embeddings)
    factorization = _factorization(family, config, name)
    return Architecture(family, model, factorization, config.vocab_size, context, config.mask_token_id)


def _factorization(family: Family, config: _Config, name: str) -> Factorization:
    if family.attention == "causal":
        return Blocks(1)
    if family.attention == "full" or not config.cross_attn:
        return WholeRow()
    named = next((size for word, size in family.named_blocks.items() if word in name.lower()), None)
    size = config.block_size or named or family.block_size
    return Blocks(size) if size and size < config.max_position_embeddings else WholeRow()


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


def _unsupported(given: dict[str, Any], supported: dict[str, list[Any]]) -> dict[str, Any]:
    return {key: given[key] for key, values in supported.items() if given.get(key) not in (None, *values)}


def _refuse(unsupported: dict[str, Any], file: Path) -> None:
    if unsupported:
        listed = ", ".join(f"{key}={str(value)[:60]}" for key, value in unsupported.items())
        raise UserError(
            f"{file} sets what mdlm does not implement, so the model would compute something else: {listed}. "
            "Name a model without that."
        )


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
