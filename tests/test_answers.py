"""Short answers among padding, from the chat file to the loss and the samples."""

import json

import numpy as np
import pytest
import torch

import mdlm
from mdlm import diffusion as d
from mdlm.data import Files
from mdlm.sampling import Confidence, Even, Sampler
from tests.sampling.toys import save
from tests.toys import full_size_spec, scorer_of, toy_model, train_as_typed

pytestmark = pytest.mark.slow

END = 256


def test_an_answers_loss_is_the_same_beside_a_short_and_a_long_one(tmp_path):
    scorer = scorer_of(toy_model(size=257))
    objective = d.MaskedDiffusion(d.Clipped(0.999, 1), d.Stratified(), d.Elbo())

    def first_row(neighbour):
        file = tmp_path / f"{len(neighbour)}.json"
        file.write_text(
            json.dumps([{"instruction": "Hi", "output": answer} for answer in ("Yes", neighbour)])
        )
        rows = Files(str(file), answer_tail=0).open_whole(None).validation.ordered(np.arange(2), 256)
        assert rows.tokens[0, -1] == END  # the padding is the end token
        batch = objective.noise(rows, d.Draw(0, 1, range(2), 2), 257)
        own = (batch.scored < 256) & (batch.weights > 0)
        return batch.targets[own].tolist(), scorer(batch)[1][own]

    (targets, beside_short), (again, beside_long) = first_row("No"), first_row("x" * 200)
    assert targets == again == [*b"Yes", END]
    torch.testing.assert_close(beside_long, beside_short)


def test_with_default_settings_each_answer_is_learnt_as_it_is_asked_for(tmp_path):
    long = "abcdefghijklmnopqrstuvwxyz"
    records = [
        {"history": [["?", "Yes"]], "instruction": "!", "output": "No"},
        {"question": "#", "answer": long},
    ]
    chat = tmp_path / "chat.json"
    chat.write_text(json.dumps(records * 20))
    (tmp_path / "held_out.json").write_text(json.dumps([{"question": "-", "answer": "-"}]))
    keys = """data.tokenizer=bytes model.dim=32 model.layers=2 trainer.steps=200 trainer.batch_size=3 optimizer.lr=0.01
        trainer.log_every=200 trainer.prompts=[] hardware=cpu hardware.precision=fp32 hardware.compile=false"""
    train_as_typed(
        f"run_dir={tmp_path}/run",
        f"data.path={chat}",
        f"data.val_path={tmp_path}/held_out.json",
        *keys.split(),
    )
    lm = mdlm.load(tmp_path / "run")
    for texts, answer in (["?"], "Yes"), (["?", "Yes", "!"], "No"), (["#"], long):
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        assert lm.chat(messages, sampler=Sampler(temperature=0)) == answer
        assert lm.chat(messages, sampler=Sampler(Even(), Confidence())) == answer


@pytest.mark.parametrize("recipe", ["auto", "sft"])
def test_by_default_no_answer_is_cut_and_padding_is_a_small_part(tmp_path, recipe):
    records = [{"question": f"Say {n} again. " * 3, "answer": f"{n} " * (2 + n % 9)} for n in range(200)]
    chat = tmp_path / "chat.json"
    chat.write_text(json.dumps([{"question": "Long?", "answer": "long " * 50}, *records]))
    spec = full_size_spec(f"recipe={recipe}", f"init_from={save(tmp_path / 'model')}", f"data.path={chat}")
    source, seq_len = spec.corpus.sources["sft"], spec.trainer.seq_len
    rows = source.ordered(np.arange(source.count(seq_len)), seq_len)
    assert seq_len == 384
    assert source.tokens > 0.7 * rows.tokens.size
    assert (rows.loss_mask & ~rows.eos_padding & (rows.tokens == ord("g"))).sum() == 50
