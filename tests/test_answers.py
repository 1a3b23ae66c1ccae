"""Short answers among padding, from the chat file to the loss."""

import json

import numpy as np
import torch

from mdlm import diffusion as d
from mdlm.data import Files
from tests.toys import scorer_of, toy_model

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
