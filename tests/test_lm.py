import itertools
import json
import math

import numpy as np
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra

import mdlm
from mdlm import sample
from mdlm.core.pixels import NO_LABEL, ImageFormat
from mdlm.diffusion import Blocks, NextToken, WholeRow
from mdlm.errors import UserError
from mdlm.lm import LanguageModel
from mdlm.models import ImageTransformer
from mdlm.sampling import Confidence, Even, Remasking, Sampler, Threshold
from mdlm.vocabulary import Vocabulary
from tests.sampling.toys import FACTORIZATIONS, config_of, opinionated, save, word_tokenizer
from tests.toys import enumerated_nelbo, train_as_typed

HELLO = [{"role": "user", "content": "Hello"}]
IDS = torch.tensor([[3, 1, 4, 1, 5, 9], [2, 6, 5, 3, 5, 8]])


def enumerated(lm, row):
    """The negative ELBO from every mask of every block, through `logits`."""
    total, size = 0.0, lm.factorization.block_length(len(row))
    for start in range(0, len(row), size):
        block = range(start, min(start + size, len(row)))
        for count in range(1, len(block) + 1):
            for masked in map(list, itertools.combinations(block, count)):
                noisy = row.index_fill(0, torch.tensor(masked), lm.mask_id)
                nats = -lm.logits(noisy[None])[0].log_softmax(-1)[masked, row[masked]].sum().item()
                total += nats / (count * math.comb(len(block), count))
    return total / len(row)


@pytest.mark.parametrize("factorization", FACTORIZATIONS)
@pytest.mark.slow
def test_a_loaded_model_knows_its_objective_and_its_nelbo_agrees_with_enumeration(tmp_path, factorization):
    lm = mdlm.load(save(tmp_path / "model", factorization, tokenizer=None))
    assert (lm.factorization, lm.mask_id, lm.vocab_size) == (factorization, 11, 11)
    tolerance = 1e-5 if factorization == NextToken() else 0.02
    assert lm.nelbo(IDS, draws=2000).tolist() == pytest.approx(
        [enumerated(lm, row) for row in IDS], rel=tolerance
    )


def test_logits_are_the_stored_models_in_float32_whatever_the_time(tmp_path):
    folder, model = save(tmp_path / "model", tokenizer=None), opinionated()
    noisy = IDS.masked_fill(IDS == 5, 11)
    torch.testing.assert_close(mdlm.load(folder).logits(noisy, t=torch.rand(2)), model.logits(model(noisy)))
    rounded = mdlm.load(folder, precision="bf16").logits(noisy.tolist())
    assert rounded.dtype == torch.float32
    assert 0 < (rounded - model.logits(model(noisy))).abs().max() < 0.2


def test_a_sequences_nelbo_depends_on_the_seed_and_not_on_its_neighbours():
    lm = LanguageModel(opinionated(), Blocks(4), None, 8)
    torch.testing.assert_close(lm.nelbo(IDS, 4)[1:], lm.nelbo(IDS[1:], 4))
    assert lm.nelbo(IDS, 4, seed=1).tolist() != lm.nelbo(IDS, 4).tolist()


@pytest.mark.parametrize("factorization", FACTORIZATIONS)
def test_generate_gives_the_continuation_alone_at_any_length(factorization):
    lm = LanguageModel(opinionated(), factorization, None, 8)
    assert [len(lm.generate("1 2 3", length).split()) for length in (0, 2, None, 30)] == [0, 2, 5, 30]
    assert lm.generate_all(["1 2 3", "4"], 9, seed=2)[0] == lm.generate("1 2 3", 9, seed=2)


def test_generate_leaves_a_model_in_training_as_it_is():
    lm, state = (
        LanguageModel(opinionated().train(), Blocks(4), None, 8, torch.bfloat16),
        torch.get_rng_state(),
    )
    assert len(lm.generate("", 8, sampler=Sampler(temperature=0.5)).split()) == 8
    assert (lm.model.training, lm.model.head().dtype) == (True, torch.float32)
    assert torch.equal(state, torch.get_rng_state())


def test_a_model_from_bare_shards_takes_a_tokenizer_that_fits(tmp_path, caplog):
    folder = save(tmp_path / "fits", tokenizer=None, model=opinionated(257))
    with pytest.raises(UserError, match="no tokenizer"):
        mdlm.load(folder).generate("Hi")
    expected = mdlm.load(save(tmp_path / "own")).generate("Hi", 9)
    assert mdlm.load(folder, tokenizer="bytes").generate("Hi", 9) == expected
    with pytest.raises(UserError, match="tokenizer=bytes"):
        mdlm.load(save(tmp_path / "small", tokenizer=None), tokenizer="bytes")
    assert not caplog.text
    mdlm.load(save(tmp_path / "large", tokenizer=None, model=opinionated(400)), tokenizer="bytes")
    assert "257 ids, and the model has 400" in caplog.text


def test_a_prompt_loses_its_start_only_if_that_is_asked_for():
    lm, long = LanguageModel(opinionated(), WholeRow(), None, 8), "1 2 3 4 5 6 7 8 9"
    for prompt, length in (long, 2), (long, "auto"), ("1 2 3 4 5 6", 3):
        with pytest.raises(UserError, match="would lose its start"):
            lm.generate(prompt, length)
    assert lm.generate(long, 2, truncate=True) == lm.generate("4 5 6 7 8 9", 2)
    assert lm.generate(long, "auto", truncate=True) == lm.generate("4 5 6 7 8 9", 2)


def test_by_default_a_sample_is_as_long_as_the_model_was_trained_on_and_a_prompt_may_fill_the_context():
    lm = LanguageModel(opinionated(), WholeRow(), None, 20, trained_length=8)
    assert [len(lm.generate("1 " * words).split()) for words in (3, 9, 15)] == [5, 8, 5]


def test_an_images_nelbo_is_the_enumerated_bound_of_its_pixels_given_the_label():
    image = ImageFormat(height=2, width=2, bins=4, classes=3)
    model = ImageTransformer(
        Vocabulary.of_images(image), dim=16, layers=1, heads=2, ff_dim=16, embedding_std=0.5
    )
    model.initialise(0)
    lm = LanguageModel(model, WholeRow(), None, image.length)
    rows = image.encode(np.array([[[0, 70], [140, 210]]] * 3), np.array([0, 2, NO_LABEL]))
    exact = [enumerated_nelbo(model, row, loss_mask=[False] + [True] * 4) / 4 for row in rows.tolist()]
    assert lm.nelbo(rows, draws=2000).tolist() == pytest.approx(exact, rel=0.02)
    with pytest.raises(UserError, match="its label's id, and then"):
        lm.nelbo(rows[:, 1:])


@pytest.mark.parametrize(
    ("given", "keys", "expected"),
    [
        (None, {"temperature": 0.3}, Sampler(temperature=0.3)),
        (None, {"top_k": 2}, Sampler(top_k=2)),
        (None, {"top_p": 0.5}, Sampler(top_p=0.5)),
        (None, {"steps": 2}, Sampler(Even(2))),
        (None, {"block_size": 3}, Sampler(block_size=3)),
        (None, {"guidance": 2}, Sampler(guidance=2)),
        (None, {"pace": Remasking(9, 0, 1), "cap": 0.5}, Sampler(Remasking(9, 0.5, 1))),
        (Sampler(Even(3), top_k=1), {"top_k": None}, Sampler(Even(3))),
        (Sampler(Threshold(1), Confidence()), {"threshold": 0.1}, Sampler(Threshold(0.1), Confidence())),
    ],
)
def test_a_sampler_key_overrides_that_of_the_sampler_and_leaves_the_others(given, keys, expected):
    lm = LanguageModel(opinionated(), WholeRow(), None, 16)
    text = lm.generate("1 2", 12, sampler=given, **keys)
    assert text == lm.generate("1 2", 12, 0, expected) != lm.generate("1 2", 12, 0, given)
    assert lm.generate_all(["1 2", "3"], 12, sampler=given, **keys)[0] == text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"temprature": 1}, r"Unknown key temprature\. Did you mean temperature\?"),
        ({"lenght": 1}, r"Did you mean length\?"),
        ({"step": 1}, r"Did you mean steps\?"),
        ({"temperature": -1}, "^temperature=-1 is not allowed"),
        ({"steps": 0}, "^steps=0 is not allowed"),
        ({"stop_at_eos": "perhaps"}, "^stop_at_eos=perhaps is not allowed"),
        ({"threshold": 0.5}, "threshold= is not a key of the pace Even"),
        ({"order": "confidence"}, "pass an instance of mdlm.sampling.Order"),
    ],
)
def test_a_wrong_sampler_key_is_refused_by_name(keys, message):
    lm = LanguageModel(opinionated(), WholeRow(), None, 8)
    for method, prompt in (lm.generate, "1"), (lm.generate_all, ["1"]), (lm.chat, HELLO):
        with pytest.raises(UserError, match=message):
            method(prompt, **keys)


@pytest.mark.slow
def test_chat_gives_the_learnt_answers_and_those_of_the_command(tmp_path, capfd):
    answers = {"Up?": "Yes", "Down!": "No"}
    (tmp_path / "chat.json").write_text(
        json.dumps([{"question": q, "answer": answers[q]} for q in [*answers] * 50])
    )
    (tmp_path / "held_out.json").write_text(json.dumps([{"question": "-", "answer": "-"}]))
    keys = f"""run_dir={tmp_path}/run data.path={tmp_path}/chat.json data.val_path={tmp_path}/held_out.json
        data.tokenizer=bytes data.answer_tail=8 model.dim=32 model.layers=1 trainer.seq_len=64 trainer.steps=150
        trainer.batch_size=4 optimizer.lr=0.02 trainer.log_every=150 trainer.prompts=[] hardware=cpu
        hardware.precision=fp32 hardware.compile=false"""
    train_as_typed(*keys.split())
    capfd.readouterr()
    lm = mdlm.load(tmp_path / "run")
    for question, answer in answers.items():
        assert lm.chat([{"role": "user", "content": question}], temperature=0.2) == answer
    assert capfd.readouterr() == ("", "")
    assert not GlobalHydra.instance().is_initialized()

    # At this temperature an answer is noise, which any other prompt, canvas or random stream would change.
    output, messages = tmp_path / "out.jsonl", [{"role": "system", "content": "S"}, *HELLO]
    typed = {"checkpoint": str(tmp_path / "run"), "chat": True, "system": "S", "prompt": "Hello", "seed": 5}
    sample.main(
        config_of("sample", "sampler.temperature=9", "sampler.pace.steps=3", output=str(output), **typed)
    )
    text = json.loads(output.read_text())["text"]
    assert text == lm.chat(messages, seed=5, temperature=9, steps=3)
    assert text == lm.chat(messages, None, 5, Sampler(Even(3), temperature=9))
    assert text != lm.chat(messages, seed=6, temperature=9, steps=3)


@pytest.mark.slow
def test_chat_gives_tools_and_other_variables_to_the_template():
    template = "{{ tools | tojson if tools }}{{ mood }}{{ messages | join(attribute='content') }}"
    tokenizer = word_tokenizer("Hello", template=template)
    lm = LanguageModel(opinionated(tokenizer.vocab_size), WholeRow(), tokenizer, 64)
    inputs = []
    lm.model.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0]))
    tools = [{"type": "function", "function": {"name": "add"}}]
    lm.chat(HELLO, 1, tools=tools, chat_template_kwargs={"mood": "calm"})
    assert lm.decode(inputs[0][:-1]) == f"{json.dumps(tools)}calmHello"


def test_mistakes_in_python_are_named():
    lm = LanguageModel(opinionated(), WholeRow(), None, 8)
    for mistake, message in [
        (lambda: lm.generate(["1", "2"]), "one prompt as a str"),
        (lambda: lm.generate_all("1 2"), "a list of them"),
        (lambda: lm.generate(seed=-1), "seed=-1"),
        (lambda: lm.generate(sampler="confidence"), "must be an object"),
        (lambda: lm.chat(HELLO), "no tokenizer, and so no chat template"),
        (lambda: lm.chat("Hello"), "takes a list of messages"),
        (lambda: lm.nelbo(IDS, seed=-1), "seed=-1"),
        (lambda: lm.logits([[1, 2], [3]]), "differ in length"),
        (lambda: Sampler(temperature=-1), "sampler.temperature=-1"),
    ]:
        with pytest.raises(UserError, match=message):
            mistake()
    assert lm.generate("1", np.int64(3), np.int64(2)) == lm.generate("1", 3, 2)


def test_a_folder_that_cannot_be_loaded_says_why(tmp_path):
    folder = save(tmp_path / "model")
    config, weights = folder / "config.json", folder / "model.safetensors"
    theirs = config.read_text().replace("mdlm.models.Transformer", "theirs.Network")
    for spoil, message in [
        ((folder / "tokenizer.json").unlink, "lacks the model's tokenizer.json"),
        (lambda: weights.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (weights.unlink, "holds no weights"),
        (lambda: config.write_text(theirs), "If you trust its author"),
    ]:
        spoil()
        with pytest.raises(UserError, match=message):
            mdlm.load(folder, trust_code="no")


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 2], "shape"),
        ([[0.5]], "integers"),
        ([[11]], "0 to 10"),
        ([[-1]], "0 to 10"),
        ([[1] * 9], "context of 8"),
    ],
)
def test_nelbo_refuses_ids_that_it_cannot_score(ids, message):
    with pytest.raises(UserError, match=message):
        LanguageModel(opinionated(), NextToken(), None, 8).nelbo(ids)
