"""The layouts of an export: whose tensor names and config.json it has, and so which programs read it."""

import inspect
import json
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from mdlm import models
from mdlm.checkpoint.model import (
    CONFIG,
    ENCODER,
    TRAINING_KEYS,
    TRANSFORMER,
    ModelConfig,
    meta_model,
    recipe_of,
)
from mdlm.data import Tokenizer
from mdlm.diffusion import NextToken, WholeRow
from mdlm.errors import UserError
from mdlm.interop.families import translate
from mdlm.interop.their_weights import fused_parts
from mdlm.models.encoder import transformers_parts
from mdlm.vocabulary import Vocabulary

# What modeling_mdlm.py implements. Importing it from there would cost an export the import of transformers.
PORTABLE_OPTIONS = """_target_ dim layers heads ff_dim kv_heads head_dim tied_head rope_theta rope_scaling
    learned_positions norm norm_gain norm_bias norm_eps mlp qk_norm qkv_bias out_bias mlp_bias output_bias shift
    embedding_std init_scale neighbour_init""".split()  # noqa: SIM905
_PORTABLE_FACTORIZATIONS = [f"mdlm.diffusion.{name}" for name in ("WholeRow", "Blocks", "NextToken")]
_ENCODER_CODE = '''"""The encoder as transformers has it, with `generate`."""

from transformers import {name}

from .generation_mdlm import UnmaskingSampler


class DiffusionEncoder(UnmaskingSampler, {name}):
    pass
'''


class Layout:
    """Our own, with code for transformers where that covers the network."""

    name = "mdlm"

    def __init__(self, config: ModelConfig) -> None:
        self.config = replace(config, adapter=None, base=None)

    @property
    def obstacle(self) -> str | None:
        """The first class or option that the code for transformers lacks. An option at its default is fine."""
        config = self.config
        if config.model.get("_target_") != TRANSFORMER:
            return str(config.model.get("_target_"))
        if config.factorization.get("_target_") not in _PORTABLE_FACTORIZATIONS:
            return str(config.factorization.get("_target_"))
        if config.vocabulary != Vocabulary(config.vocab_size, config.mask_id):
            return "this kind of vocabulary"
        parameters = inspect.signature(models.Transformer).parameters
        for key, value in config.model.items():
            if key not in PORTABLE_OPTIONS and (key not in parameters or value != parameters[key].default):
                return f"model.{key}={value}"
        return None

    def modules(self, ours: str) -> dict[str, slice]:
        """Return the modules that one of ours becomes, each with its rows."""
        return {ours: slice(None)}

    def renamed(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            module, dot, leaf = name.rpartition(".")
            for theirs, rows in self.modules(module).items():
                yield f"{theirs}{dot}{leaf}", tensor[rows]

    def write_config(self, folder: Path, tokenizer: Tokenizer | None, dtype: str) -> None:
        config = self.config
        if self.obstacle:
            config.write(folder, None)
            return
        _copy_code(folder, "modeling_mdlm.py", "generation_mdlm.py", "rope.py")
        classes = dict.fromkeys(("AutoModel", "AutoModelForMaskedLM"), "modeling_mdlm.MdlmModel")
        self.config = replace(
            config, model={key: config.model[key] for key in config.model if key in PORTABLE_OPTIONS}
        )
        self.config.write(
            folder,
            None,
            model_type="mdlm",
            architectures=["MdlmModel"],
            auto_map={"AutoConfig": "modeling_mdlm.MdlmConfig", **classes},
            dtype=dtype,
            hidden_size=config.model["dim"],
            **self._for_generate(tokenizer, frame_ids=[]),
        )

    def _for_generate(self, tokenizer: Tokenizer | None, frame_ids: list[int]) -> dict[str, Any]:
        factorization = self.config.factorization
        generation = {
            "context": self.config.context,
            "block_size": 1 if factorization == recipe_of(NextToken()) else factorization.get("block_size"),
            "stop_ids": list(tokenizer.stop_ids) if tokenizer else [],
            "frame_ids": frame_ids,
        }
        return {"mask_token_id": self.config.mask_id, "generation": generation}

    def _write_theirs(self, folder: Path, content: dict[str, Any], dtype: str) -> None:
        """Write another program's config.json, with what mdlm needs to read the model again."""
        training = {key: getattr(self.config, key) for key in TRAINING_KEYS}
        content = content | {"training": {key: value for key, value in training.items() if value is not None}}
        content |= {key: dtype for key in ("dtype", "torch_dtype") if key in content}
        (folder / CONFIG).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


class EncoderLayout(Layout):
    """transformers' own class reads it. The code beside it only adds `generate`."""

    name = "encoder"
    obstacle = None

    def modules(self, ours: str) -> dict[str, slice]:
        return {ours.removeprefix("network."): slice(None)}

    def write_config(self, folder: Path, tokenizer: Tokenizer | None, dtype: str) -> None:
        model = self.config.model
        name = transformers_parts(model["config"])[0].__name__
        (folder / "modeling_encoder.py").write_text(_ENCODER_CODE.format(name=name), encoding="utf-8")
        _copy_code(folder, "generation_mdlm.py")
        added = self._for_generate(tokenizer, frame_ids=[model["start_id"], model["end_id"]])
        added["architectures"] = [name]
        added["auto_map"] = {"AutoModelForMaskedLM": "modeling_encoder.DiffusionEncoder"}
        self._write_theirs(folder, model["config"] | added, dtype)


class FamilyLayout(Layout):
    """That of the decoder that the model was imported from, such as LLaDA."""

    name = "original"
    obstacle = None

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        if config.original is None:
            raise UserError(
                "layout=original is for a model that was imported, and this one was not. Drop it."
            )
        self.original = config.original
        architecture = translate(config.original, Path("The original config.json"))
        self.family = architecture.family
        self.network = meta_model(config.model, config.vocabulary)
        for key, value in architecture.model.items():
            if config.model.get(key) != value and not (key == "shift" and self.family.attention == "causal"):
                raise self._refusal(f"model.{key} is no longer {value}")
        if self.family.adaln:
            raise self._refusal("its adaptive norms have been folded into the weights")

    def check_runs(self) -> None:
        """Refuse a model that the family's own code would run wrongly."""
        has_blocks = self.config.factorization != recipe_of(WholeRow())
        if self.family.attention == "causal":
            raise self._refusal("that is an autoregressive model, without a mask token")
        if self.family.attention == ("full" if has_blocks else "blocks") or (
            has_blocks and "block_size" not in self.config.factorization
        ):
            raise self._refusal("it was trained with another objective, and so with other attention")

    def modules(self, ours: str) -> dict[str, slice]:
        names = self.family.module_names(ours)
        if not (parts := fused_parts(self.network, ours, len(names))):
            return {names[0]: slice(None)}
        return {name: slice(sum(parts[:at]), sum(parts[: at + 1])) for at, name in enumerate(names)}

    def write_config(self, folder: Path, tokenizer: Tokenizer | None, dtype: str) -> None:
        content = {key: value for key, value in self.original.items() if key != "block_size"}
        content["mask_token_id"] = self.config.mask_id
        if block_size := self.config.factorization.get("block_size"):
            content["block_size"] = block_size
        self._write_theirs(folder, content, dtype)

    def _refusal(self, cause: str) -> UserError:
        return UserError(
            f"This model cannot have the layout of {self.original['model_type']}: {cause}. Set layout=mdlm."
        )


def choose_layout(config: ModelConfig, original: bool) -> Layout:
    if config.model.get("_target_") == ENCODER:
        return EncoderLayout(config)
    return FamilyLayout(config) if original else Layout(config)


def _copy_code(folder: Path, *names: str) -> None:
    for name in names:
        shutil.copyfile(Path(models.__file__).with_name(name), folder / name)
