"""One of transformers' masked language models, such as BERT, as a denoiser. Shapes: B batch, L length, D width."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mdlm.diffusion import Factorization, WholeRow
from mdlm.errors import Count, Natural, UserError
from mdlm.models.attention import Cache, Mask
from mdlm.models.denoiser import Denoiser, ParameterSpec, Role
from mdlm.models.layers import LayerNorm
from mdlm.vocabulary import Vocabulary


class Encoder(Denoiser):
    """Puts each sequence between the start and the end token, as the model was trained, and drops both again."""

    isolates_segments = False

    def __init__(
        self,
        vocabulary: Vocabulary,
        config: dict[str, Any],
        start_id: Natural,
        end_id: Natural,
        max_length: Count,
    ) -> None:
        """`config` is transformers' config.json. `max_length` does not count the two added tokens."""
        super().__init__(vocabulary)
        self.start_id = start_id
        self.end_id = end_id
        self.max_length = max_length
        self.network = _build(config)

        decoder = self.network.get_output_embeddings()
        if not isinstance(decoder, nn.Linear):
            raise UserError("its logits do not come from one linear layer")
        head = decoder.weight
        bias = decoder.bias
        names = _drop_tied_copies(self, decoder)
        vectors = [name for parameter, name in names.items() if parameter.shape == (decoder.out_features,)]
        self._head_name = names[head]
        self._bias_name = next(iter(vectors), None) if bias is None else names[bias]
        self._hidden: list[Tensor] = []
        decoder.forward = self._keep_hidden  # type: ignore[method-assign, assignment]
        _normalise_in_float32(self.network)
        self._constants = _unregister_buffers(self.network)
        self.train()

    @property
    def layers(self) -> nn.ModuleList:  # type: ignore[override]
        lists = [module for module in self.network.modules() if isinstance(module, nn.ModuleList)]
        return max(lists, key=lambda layers: sum(parameter.numel() for parameter in layers.parameters()))

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Mask = None,
        caches: Sequence[Cache] | None = None,
    ) -> Tensor:
        """`mask` may only hide padding at the end of a sequence."""
        framed = F.pad(F.pad(tokens, (1, 0), value=self.start_id), (0, 1), value=self.end_id)
        if mask is None:
            return self.encode(framed)[:, 1:-1]
        assert isinstance(mask, Tensor)
        end = 1 + mask[:, 0, 0].sum(dim=-1, keepdim=True)  # (B, 1)
        places = torch.arange(framed.shape[1], device=tokens.device)
        return self.encode(framed.masked_fill(places >= end, self.end_id), (places <= end).long())[:, 1:-1]

    def encode(self, ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Return the hidden states, (B, L, D), of ids that hold their own start and end tokens."""
        for module, name in self._constants:
            setattr(module, name, getattr(module, name).to(ids.device))
        self.network(input_ids=ids, attention_mask=attention_mask)
        return self._hidden.pop()

    def head(self) -> Tensor:
        return self.get_parameter(self._head_name)

    def head_bias(self) -> Tensor | None:
        return self.get_parameter(self._bias_name) if self._bias_name else None

    def train(self, mode: bool = True) -> "Encoder":
        """Keep dropout off, since a resumed run could not repeat its draws."""
        return super().train(False)

    @property
    def cacheable(self) -> bool:
        return False

    def check_length(self, length: int) -> None:
        if length > self.max_length:
            raise UserError(
                f"Sequences of {length:,} tokens do not fit this encoder, which takes {self.max_length:,} beside its "
                "start and end tokens. Use shorter ones."
            )

    def check_factorization(self, factorization: Factorization) -> None:
        if not isinstance(factorization, WholeRow):
            raise UserError("An encoder's tokens all see each other, so it needs objective=mdlm. Set that.")

    def _keep_hidden(self, hidden: Tensor) -> Tensor:
        """Stand in for the decoder. The loss forms the logits, a chunk at a time."""
        self._hidden[:] = [hidden]
        return hidden.new_zeros(1, 1, 1)

    def _spec(self, name: str, parameter: Tensor) -> ParameterSpec:
        try:
            return super()._spec(name, parameter)
        except UserError:  # such as a convolution's kernel, which AdamW then trains
            return ParameterSpec(Role.VECTOR, tuple(parameter.shape))


def safe_config(config: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys with which a file could make transformers fetch or run code, or that hold a local path."""
    unsafe = (
        "implementation",
        "auto_map",
        "kernel_config",
        "custom_",
        "quantization",
        "transformers_weights",
    )
    return {
        key: safe_config(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.startswith("_") and not any(word in key for word in unsafe)
    }


def transformers_parts(config: dict[str, Any]) -> tuple[Any, Any]:
    """Return transformers' class for this masked language model, and its config object."""
    import transformers  # slow, and only an encoder needs it

    transformers.logging.set_verbosity_error()
    built = transformers.AutoConfig.for_model(**safe_config(config) | {"dtype": "float32"})
    return transformers.MODEL_FOR_MASKED_LM_MAPPING[type(built)], built


def _build(config: dict[str, Any]) -> Any:
    """Build the network with its parameters on the default device, which may be meta, and with real buffers."""
    device = torch.get_default_device()

    def moved(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.device == device:  # it may be tied to another
            return parameter
        return nn.Parameter(parameter.to(device), parameter.requires_grad)

    with torch.device("cpu"):
        kind, built = transformers_parts(config)
        with nn.modules.module.register_module_parameter_registration_hook(moved):
            return kind(built)


def _drop_tied_copies(model: nn.Module, decoder: nn.Module) -> dict[Tensor, str]:
    """Leave each parameter one name, as sharding needs, and return the names. The decoder's copies go unread."""
    names: dict[Tensor, str] = {}
    for prefix, module in sorted(model.named_modules(), key=lambda named: named[1] is decoder):
        for leaf, parameter in list(module.named_parameters(recurse=False)):
            if parameter in names:
                setattr(module, leaf, None)
            names.setdefault(parameter, f"{prefix}.{leaf}")
    return names


def _normalise_in_float32(network: nn.Module) -> None:
    """Swap in our LayerNorm, since torch's refuses a float32 input beside weights in bf16."""
    for name, norm in list(network.named_modules()):
        if type(norm) is nn.LayerNorm and len(norm.normalized_shape) == 1:
            ours = LayerNorm(
                norm.normalized_shape[0], norm.eps, norm.weight is not None, norm.bias is not None
            )
            network.set_submodule(name, ours)


def _unregister_buffers(network: nn.Module) -> list[tuple[nn.Module, str]]:
    """Make plain attributes of the buffers. They follow from the config, and sharding would empty them."""
    constants = []
    for module in network.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            delattr(module, name)
            setattr(module, name, buffer.clone())  # a clone is no longer marked as a buffer
            constants.append((module, name))
    return constants
