"""A stored model: config.json, the tokenizer and the weights. Every checkpoint's folder is one too."""

import dataclasses
import json
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mdlm.checkpoint import tensors
from mdlm.config.instantiate import checked, instantiate
from mdlm.config.migrate import migrate
from mdlm.core.outputs import read_versioned, write_versioned, write_whole
from mdlm.core.pixels import ImageFormat
from mdlm.data import Tokenizer, load_tokenizer
from mdlm.diffusion import Blocks, Factorization
from mdlm.errors import Count, Natural, UserError
from mdlm.models import Denoiser, LoRA
from mdlm.models.lora import stored_parameters
from mdlm.vocabulary import Vocabulary

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
TRANSFORMER = "mdlm.models.Transformer"
ENCODER = "mdlm.models.Encoder"
_FORMAT = ("mdlm-model", 2)
# An export's config.json serves transformers too, which may add to it when it saves the model again.
_KEYS_OF_TRANSFORMERS = (
    *("model_type", "architectures", "auto_map", "dtype", "transformers_version"),
    *("hidden_size", "mask_token_id", "generation"),
)
TRAINING_KEYS = (
    "step",
    "trained_length",
    "chat",
    "completion_length",
)  # an export in another layout keeps them
_OPTIONAL_KEYS = ("trained_length", "chat", "completion_length", "original", "adapter", "base")


@dataclass(frozen=True)
class Base:
    """The weights that an adapter lies over, or that a task compares with. They are not copied into a run."""

    name: str  # an absolute path or a Hub repo
    digest: str


@dataclass(frozen=True)
class ModelConfig:
    model: dict[str, Any]  # the `model` group, with its `_target_`
    factorization: dict[str, Any]  # likewise: the part of the objective that outlives training
    vocab_size: Count
    mask_id: Natural
    context: Count  # the longest sequence that it, or a model that it started from, was trained on
    has_tokenizer: bool
    step: Natural = 0
    image: ImageFormat | None = None
    trained_length: Count | None = None  # the longest that it has denoised, if that is less than the context
    chat: bool | None = None  # whether it was last trained on conversations; None: not on record
    completion_length: Count | None = None  # the canvas on which it was post-trained
    original: dict[str, Any] | None = None  # the config.json of the imported model that it comes from
    adapter: LoRA | None = None  # if set, the folder holds the adapter's weights alone
    base: Base | None = None

    def expects_chat(self, tokenizer: Tokenizer | None) -> bool:
        """Return whether it was last trained on conversations, or failing a record, whether it has a chat template."""
        return bool(tokenizer and tokenizer.chat_template) if self.chat is None else self.chat

    @property
    def has_denoised(self) -> bool:
        """False for an autoregressive model that was imported, and not yet trained."""
        return self.step > 0 or self.factorization != recipe_of(Blocks(1))

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.vocab_size, self.mask_id, self.image)

    def write(self, folder: Path, tokenizer: Tokenizer | None, **for_transformers: Any) -> None:
        if tokenizer is not None:
            tokenizer.save(folder)
        content = dataclasses.asdict(self) | for_transformers
        for key in _OPTIONAL_KEYS:
            if content[key] is None:
                del content[key]
        write_versioned(folder / CONFIG, *_FORMAT, content)

    @staticmethod
    def read(folder: Path) -> "ModelConfig":
        content = read_versioned(folder / CONFIG, *_FORMAT)
        content = {key: value for key, value in content.items() if key not in _KEYS_OF_TRANSFORMERS}
        try:
            # These two stay plain data: nothing that a file names is imported before `vet`.
            model = migrate(dict(content.pop("model")))
            factorization = migrate(dict(content.pop("factorization")))
            if _names_code(content):
                raise ValueError("_target_ is out of place")
            return ModelConfig(model, factorization, **checked(ModelConfig, content))
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{folder / CONFIG} is damaged: {error} Restore it from a copy.") from None

    @property
    def has_own_network(self) -> bool:
        return _is_own(self.model, Denoiser)

    @property
    def has_nested_code(self) -> bool:
        return _names_code(list(self.model.values()))

    @property
    def needs_trust(self) -> bool:
        return not (self.has_own_network and _is_own(self.factorization, Factorization))

    def vet(self, folder: Path) -> None:
        """Refuse a config that names anything but this package's own networks and factorizations."""
        if self.needs_trust:
            name = (self.factorization if self.has_own_network else self.model).get("_target_")
            raise UserError(
                f"{folder / CONFIG} names code that is not one of mdlm's own classes ({name}), and loading "
                "would run it. If you trust its author, pass trust_code=true."
            )


def meta_model(model: dict[str, Any], vocabulary: Vocabulary, adapter: LoRA | None = None) -> Denoiser:
    """Build the network on the meta device, where it has shapes and no storage."""
    with torch.device("meta"):
        built = instantiate(model, "model", vocabulary=vocabulary)
    if not isinstance(built, Denoiser):
        raise UserError(f"model._target_={model['_target_']} must subclass mdlm.models.Denoiser.")
    if adapter:
        adapter.apply(built)
    return built


def check_weights(folder: Path) -> None:
    """Refuse a folder whose tensors are not those that its config describes. A user's class is not imported."""
    config = ModelConfig.read(folder)
    if config.has_own_network:
        model = meta_model(config.model, config.vocabulary, config.adapter)
        tensors.check_fit(folder, stored_parameters(model))


def read_tokenizer(folder: Path) -> Tokenizer | None:
    if not ModelConfig.read(folder).has_tokenizer:
        return None
    if not (folder / "tokenizer.json").exists():
        raise UserError(f"{folder} lacks the model's tokenizer.json. Copy the whole folder again.")
    return load_tokenizer(str(folder))


def recipe_of(factorization: Factorization) -> dict[str, Any]:
    """Return the config that builds `factorization` again."""
    kind = type(factorization)
    module = "mdlm.diffusion" if kind.__module__.startswith("mdlm.diffusion") else kind.__module__
    return {"_target_": f"{module}.{kind.__qualname__}", **vars(factorization)}


def write_weights(folder: Path, weights: Iterable[tuple[str, Tensor]], file_bytes: int = 4 * 2**30) -> None:
    """Write whole tensors as they arrive: to model.safetensors, or past `file_bytes` to numbered files."""
    pending: dict[str, Tensor] = {}
    index: dict[str, str] = {}

    def flush() -> None:
        file = f"model-{len(set(index.values())) + 1:05}.safetensors"
        tensors.write_file(folder / file, pending)
        index.update(dict.fromkeys(pending, file))
        pending.clear()

    for name, tensor in weights:
        if pending and sum(held.nbytes for held in pending.values()) + tensor.nbytes > file_bytes:
            flush()
        pending[name] = tensor.detach().cpu()
    if index:
        flush()
        write_whole(folder / WEIGHT_INDEX, json.dumps({"metadata": {}, "weight_map": index}, indent=2))
    else:
        tensors.write_file(folder / WEIGHTS, pending)


def _names_code(value: Any) -> bool:
    return '"_target_"' in json.dumps(value)


def _is_own(recipe: dict[str, Any], kind: type) -> bool:
    """Return whether `recipe` builds a subclass of `kind` from the package of `kind`, and nothing else."""
    name = str(recipe.get("_target_"))
    package = kind.__module__.rpartition(".")[0]
    if _names_code(list(recipe.values())) or not name.startswith(f"{package}."):
        return False
    try:
        target = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return False
    return isinstance(target, type) and issubclass(target, kind)
