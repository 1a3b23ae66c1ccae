"""Models that are small enough to reason about."""

import copy
import functools

import tokenizers
import torch
from torch import nn

from mdlm.checkpoint.model import ModelConfig, recipe_of, write_weights
from mdlm.config.command import compose
from mdlm.data import Tokenizer, load_tokenizer
from mdlm.diffusion import Blocks, NextToken, WholeRow
from mdlm.models import Denoiser, Transformer
from mdlm.sampling import Canvas, Network
from mdlm.vocabulary import Vocabulary

FACTORIZATIONS = [WholeRow(), Blocks(4), NextToken()]
SHAPE = {"dim": 32, "layers": 2, "heads": 4, "kv_heads": 2, "ff_dim": 48, "tied_head": False}


def opinionated(size=11, mask_id=None, seed=0):
    """An untrained transformer whose predictions are sharp and depend strongly on the other tokens."""
    model = Transformer(Vocabulary(size, size if mask_id is None else mask_id), **SHAPE)
    model.initialise(seed)
    with torch.no_grad():
        model.output.weight.mul_(12)
    return model.eval()


def word_tokenizer(*texts, template=None):
    """A byte-level BPE in which each word of `texts` is one token. Id 0 starts a document, and 1 ends it."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<s>", "</s>"],
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer("words", backend, {"bos_token": "<s>", "eos_token": "</s>"}, template, start_ids=[0])


def save(folder, factorization=FACTORIZATIONS[0], context=32, tokenizer="bytes", model=None):
    tokenizer = load_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
    model = model or opinionated(tokenizer.vocab_size if tokenizer else 11)
    recipe, words = {"_target_": "mdlm.models.Transformer", **SHAPE}, model.vocabulary
    folder.mkdir(parents=True)
    config = ModelConfig(
        recipe, recipe_of(factorization), words.size, words.mask_id, context, bool(tokenizer), 7
    )
    config.write(folder, tokenizer)
    write_weights(folder, model.named_parameters())
    return folder


def config_of(command, *overrides, **keys):
    """The command's config. Hydra takes a tenth of a second, so top-level `keys` are set without it."""
    return copy.deepcopy(_composed(command, overrides)) | keys


@functools.cache
def _composed(command, overrides):
    return compose(command, ["checkpoint=null", *overrides])


class Table(Denoiser):
    """Predicts row i of a table at position i, whatever the input. It keeps the inputs that it was given."""

    def __init__(self, probabilities):
        table = torch.as_tensor(probabilities).log().clamp(min=-1e4)
        super().__init__(Vocabulary(table.shape[1], table.shape[1]))
        self.table, self.layers, self.inputs = nn.Parameter(table.T.contiguous()), nn.ModuleList(), []

    def forward(self, tokens, positions=None, mask=None, caches=None):
        self.inputs.append(tokens)
        return nn.functional.one_hot(positions % self.table.shape[1], self.table.shape[1]).float()

    def head(self):
        return self.table


def network_of(model, factorization=FACTORIZATIONS[0], context=64, **more):
    return Network(model, factorization, context, **more)


def filled(sampler, network, templates, seed=0, first_index=0):
    canvases = [Canvas(template, index) for index, template in enumerate(templates, first_index)]
    sampler.fill(network, canvases, seed)
    assert not any(canvas.masked.any() for canvas in canvases)
    return canvases


def tokens(*arguments, **keywords):
    return [canvas.tokens.tolist() for canvas in filled(*arguments, **keywords)]


def reveal_order(sampler, network, template, seed=0):
    """The positions that each pass revealed, and the finished canvas."""
    canvas, steps = Canvas(template), []
    shown = set(canvas.given.nonzero()[0].tolist())

    def watch():
        steps.append(sorted(set((~canvas.masked).nonzero()[0].tolist()) - shown))
        shown.update(steps[-1])

    sampler.fill(network, [canvas], seed, [watch])
    return steps, canvas
