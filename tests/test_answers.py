"""Short answers among padding, from the chat file to the loss and the samples."""

import json

import numpy as np
import torch

import mdlm
from mdlm import diffusion as d
from mdlm.data import Files
from mdlm.sampling import Confidence, Even, Sampler
from tests.toys import scorer_of, toy_model, train

END = 256
ANSWERS = ["Yes", "No way", "Perhaps so"]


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


def test_the_canvas_does_not_tell_the_answer(tmp_path):
    chat = tmp_path / "chat.json"
    chat.write_text(json.dumps([{"instruction": "Hi", "output": answer} for answer in ANSWERS * 200]))
    keys = "trainer.seq_len=160 trainer.steps=400 trainer.log_every=400 model.dim=32 optimizer.lr=0.01"
    train(tmp_path / "run", f"data.path={chat}", *keys.split())
    lm = mdlm.load(tmp_path / "run")
    prompt = lm.tokenizer.chat_prompt([{"role": "user", "content": "Hi"}])

    def answers(sampler, length):
        canvases = [lm.canvas(prompt, length, index=index) for index in range(8)]
        sampler.fill(lm.network, canvases)
        return {lm.text(canvas) for canvas in canvases}

    for cure in ({}, {"block_size": 16}, {"eos_last": True}):
        assert answers(Sampler(Even(), Confidence(), **cure), 128) <= set(ANSWERS)
    assert len(answers(Sampler(), 68) & set(ANSWERS)) > 1
