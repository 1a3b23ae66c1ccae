"""Tiny random models that transformers itself builds and saves."""

import json

import pytest
import torch

from mdlm.data import load_tokenizer

transformers = pytest.importorskip("transformers")

SHAPE = {"vocab_size": 264, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
IDS = torch.arange(48).view(2, 24) * 37 % 251


def saved(folder, family="llama", tokenizer=True, shard_size="1GB", **settings):
    """Every weight is random, gains and biases too. The embedding is padded past the 257 ids of bytes."""
    lacks = ("intermediate_size", "num_key_value_heads") if family == "gpt2" else ()
    shape = {key: value for key, value in SHAPE.items() if key not in lacks}
    config = transformers.AutoConfig.for_model(family, **shape | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.normal_(float("norm" in name), 0.3, generator=generator)
    model.save_pretrained(folder, max_shard_size=shard_size)
    if tokenizer:
        load_tokenizer("bytes").save(folder)
    return model


def edit_config(folder, **changes):
    """A key that is changed to `...` is dropped."""
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=5e-5, rtol=1e-5)


SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
LETTERS = "abcdefghijklmnopqrstuvwxyz.,:0123456789"


def saved_encoder(folder, family="bert", **settings):
    """A masked language model with a tokenizer of letters, whose mask is not its last id."""
    pieces = [*SPECIAL, *LETTERS, *(f"##{letter}" for letter in LETTERS)]
    transformers.BertTokenizer({piece: id for id, piece in enumerate(pieces)}).save_pretrained(folder)
    shape = {key: value for key, value in SHAPE.items() if key != "num_key_value_heads"}
    ids = {"vocab_size": len(pieces), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    config = transformers.AutoConfig.for_model(family, **shape | ids | settings)
    model = transformers.AutoModelForMaskedLM.from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        weight.data.normal_(float("norm" in name.lower() and "bias" not in name), 0.3, generator=generator)
    model.save_pretrained(folder)
    return model
