import math

import numpy as np
import pytest
import torch

from mdlm.errors import UserError
from mdlm.evals.generation import Judge, quality
from tests.evals.judges import save_judge

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return Judge(str(save_judge(tmp_path_factory.mktemp("judge"))))


def own_nats(judge, text):
    ids = torch.tensor([list(text.encode())])
    return judge.model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)


def test_perplexity_pools_the_tokens_and_agrees_with_the_librarys_own_loss(judge):
    texts = ["To be, or not", "that"]
    result = quality(judge, texts, [np.array([1, 2]), np.array([1, 1])])
    assert result["perplexity"] == pytest.approx(
        math.exp(sum(own_nats(judge, t) for t in texts) / 15), rel=1e-4
    )
    assert result["entropy"] == pytest.approx(math.log(2) / 2)


def test_a_text_longer_than_the_judges_context_has_each_token_scored_once(judge):
    text = "Whether 'tis nobler in"
    assert judge.score(text) == pytest.approx((own_nats(judge, text[:16]) + own_nats(judge, text[15:]), 21))


def test_texts_with_nothing_to_score_have_no_perplexity(judge):
    assert quality(judge, ["", "a"], [np.array([]), np.array([1])])["perplexity"] is None


def test_a_real_judge_prefers_prose_to_noise_and_a_loop_to_prose():
    try:
        judge = Judge("distilbert/distilgpt2")
    except UserError as error:
        pytest.skip(f"the Hub is not reachable: {error}")
    prose = "The ship left the harbour at dawn, and by noon the coast was out of sight."
    texts = ["the king " * 30, prose, " ".join(sorted(prose.split()))]
    loop, plain, noise = (quality(judge, [text], [np.array(list(text.encode()))]) for text in texts)
    assert loop["perplexity"] < plain["perplexity"] < noise["perplexity"]
    assert loop["entropy"] < plain["entropy"]
