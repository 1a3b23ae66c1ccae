import json
import math

import numpy as np
import pytest
import torch

import mdlm
from mdlm import evaluate
from mdlm.diffusion import NextToken
from mdlm.errors import UserError
from tests.evals.judges import save_judge
from tests.sampling.toys import FACTORIZATIONS, config_of, opinionated, save

TEXT = "Now is the winter of our discontent, made glorious summer by this sun of York — naïvely.\n"
IDS = [*TEXT.encode(), 256]


@pytest.fixture
def run(tmp_path):
    (tmp_path / "held, out.txt").write_text(TEXT, encoding="utf-8")

    def run(model, *overrides, path=tmp_path / "held, out.txt", **keys):
        output = tmp_path / "result.json"
        config = config_of("evaluate", *overrides, checkpoint=str(model), **{"output": str(output)} | keys)
        config["data"]["path"] = str(path)
        evaluate.main(config)
        return json.loads(output.read_text())

    return run


@pytest.mark.parametrize("factorization", FACTORIZATIONS)
def test_a_uniform_model_scores_ln_v_over_every_token(run, tmp_path, factorization):
    model = opinionated(257)
    torch.nn.init.zeros_(model.output.weight)
    result = run(save(tmp_path / "model", factorization, model=model))
    assert len(IDS) % 32
    assert (result["tokens"], result["nelbo_stderr"]) == (len(IDS), pytest.approx(0, abs=1e-5))
    assert (result["nelbo"], result["perplexity"]) == pytest.approx((math.log(257), 257), rel=1e-5)
    assert result["bits_per_byte"] == pytest.approx(math.log2(257) * len(IDS) / len(TEXT.encode()))


def test_an_autoregressive_model_gets_its_exact_likelihood_with_the_short_last_sequence(run, tmp_path):
    folder = save(tmp_path / "model", NextToken())
    lm, rows = mdlm.load(folder), torch.tensor(IDS).split(32)
    nats = sum(
        torch.nn.functional.cross_entropy(lm.logits(row[None])[0], row, reduction="sum") for row in rows
    )
    assert run(folder)["nelbo"] == pytest.approx(nats.item() / len(IDS), rel=1e-5)


@pytest.mark.parametrize("factorization", FACTORIZATIONS)
def test_the_result_is_the_same_whatever_the_batch_size(run, tmp_path, factorization):
    folder = save(tmp_path / "model", factorization)
    one, *others = (run(folder, batch_size=size) for size in (1, 2, 50))
    for key in ("nelbo", "nelbo_stderr"):
        assert [other[key] for other in others] == pytest.approx([one[key]] * 2, rel=1e-4)


@pytest.mark.slow
def test_generative_perplexity_comes_with_entropy_real_text_and_all_that_repeats_it(run, tmp_path):
    overrides = ["sampler=ancestral", "sampler.pace.steps=4", "sampler.top_p=0.9", "seed=4", "length=20"]
    result = run(save(tmp_path / "model"), "samples=6", f"judge={save_judge(tmp_path / 'judge')}", *overrides)
    counts = [np.unique(IDS[start : start + 20], return_counts=True)[1] / 20 for start in range(0, 80, 20)]
    assert result["real"]["entropy"] == pytest.approx(np.mean([-(f * np.log(f)).sum() for f in counts]))
    assert (result["real"]["count"], result["generated"]["count"]) == (4, 6)
    assert result["generated"]["passes"] <= 4
    assert result["generated"]["perplexity"] != result["real"]["perplexity"]
    assert evaluate.main(result["settings"]) == result


def test_token_shards_are_scored_by_a_model_that_has_no_tokenizer(run, tmp_path):
    folder = save(tmp_path / "model", NextToken(), tokenizer=None)
    np.save(tmp_path / "ids.npy", ids := np.arange(30, dtype=np.uint16) % 11)
    result = run(folder, path=tmp_path / "ids.npy")
    assert result["nelbo"] == pytest.approx(mdlm.load(folder).nelbo(ids[None]).item())
    assert (result["tokens"], result["bits_per_byte"]) == (30, None)


@pytest.mark.slow
def test_chat_is_scored_by_its_answers_alone_and_none_is_cut_unasked(run, tmp_path):
    model, chat = save(tmp_path / "model", NextToken()), tmp_path / "chat.jsonl"
    chat.write_text(json.dumps({"question": "a", "answer": "Yes"}))
    result = run(model, "data.answer_tail=6", "data.vary_tail=false", path=chat)
    ids = torch.tensor([[*b"User:\na\n\nAssistant:\nYes", *[256] * 7]])
    nats = -mdlm.load(model).logits(ids).log_softmax(-1).gather(2, ids[..., None])[0, 20:, 0]
    assert (result["tokens"], result["nelbo"]) == (4, pytest.approx(nats[:4].mean().item()))
    assert result["nelbo_with_tail"] == pytest.approx(nats.mean().item())
    chat.write_text(json.dumps({"question": "a", "answer": "Yes" * 9}))
    with pytest.raises(UserError, match="has 48 tokens, and the model's context is 32"):
        run(model, path=chat)
    assert run(model, path=chat, seq_len=32)["tokens"] == 12


def test_the_text_to_score_has_no_default(tmp_path):
    with pytest.raises(UserError, match=r"data\.path= is required"):
        evaluate.main(config_of("evaluate", checkpoint=str(save(tmp_path / "model"))))


def test_text_is_not_read_as_bytes_for_a_model_from_bare_shards(run, tmp_path):
    with pytest.raises(UserError, match=r"data\.tokenizer"):
        run(save(tmp_path / "model", tokenizer=None, model=opinionated(300)))


@pytest.mark.parametrize(
    ("overrides", "keys", "message"),
    [
        ([], {"seq_len": 33}, "32 or less"),
        ([], {"draws": 0}, "draws=0"),
        ([], {"length": 8}, "Add samples="),
        (["data.val_path=other.txt"], {}, "no data.val_path"),
        (["data.mask_id=3"], {}, "not in the model's tokens"),
        ([], {"samples": 2, "length": 500}, "Lower length"),
        pytest.param(
            [], {"samples": 2, "judge": "./model"}, "judge=.* cannot be loaded", marks=pytest.mark.slow
        ),
        ([], {"output": "held, out.txt"}, "not an earlier result"),
    ],
)
def test_mistakes_are_refused_before_any_work(run, tmp_path, monkeypatch, overrides, keys, message, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        run(save(tmp_path / "model"), *overrides, **keys)
    assert "nelbo" not in capsys.readouterr().out
    assert (tmp_path / "held, out.txt").read_text("utf-8") == TEXT
