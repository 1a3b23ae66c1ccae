import pytest
import torch

from mdlm.data import load_tokenizer


def save_judge(folder):
    """An untrained GPT-2 over bytes with a context of 16, in transformers' own format."""
    transformers = pytest.importorskip("transformers")
    ends = {"bos_token_id": 256, "eos_token_id": 256}
    config = transformers.GPT2Config(
        vocab_size=257, n_positions=16, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5, **ends
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    load_tokenizer("bytes").save(folder)
    return folder
