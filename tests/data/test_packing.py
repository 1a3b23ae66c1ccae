from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mdlm import diffusion, evaluate
from mdlm.config.command import compose
from mdlm.data import Files, Phased
from mdlm.data.chat_source import Packing
from mdlm.errors import UserError
from mdlm.rows import Rows
from tests.toys import scorer_of, spec_of, toy_model, train


def chat(count):
    """With its number in its answer, conversation n has 23 + n % 7 + n % 11 tokens, and a prompt of 19 + n % 7."""
    return [{"prompt": "q" * (n % 7), "completion": f"{n:03}" + "a" * (n % 11)} for n in range(count)]


def numbers(rows):
    """Of the conversations in each row, in order."""
    starts = rows.loss_mask & ~np.roll(rows.loss_mask, 1, axis=1)
    return [int(bytes(rows.tokens[row, at : at + 3].tolist())) for row, at in np.argwhere(starts)]


@pytest.fixture
def packed(write):
    train, held_out = write("chat.jsonl", chat(200)), write("more.jsonl", chat(9))
    return Files(
        str(train), str(held_out), answer_tail=3, vary_tail=False, pack_conversations=True, allow_overlap=True
    )


@given(st.lists(st.integers(1, 1001), max_size=60))
def test_each_item_is_in_one_row_that_it_fits(sizes):
    sizes = np.array(sizes, np.int64)
    packing = Packing(100 + np.arange(len(sizes)), sizes, 1001)
    rows = [packing[row] - 100 for row in range(len(packing))]
    assert sorted(item for row in rows for item in row) == list(range(len(sizes)))
    assert all(0 < sizes[row].sum() <= 1001 for row in rows)


@pytest.mark.parametrize("length", [512, 4096])
def test_rows_are_about_as_few_as_with_first_fit_decreasing(length):
    sizes = np.random.default_rng(0).lognormal(5, 1, 2000).astype(np.int64).clip(1, length)
    free = np.full(len(sizes), length)
    for size in sorted(sizes, reverse=True):
        free[np.argmax(free >= size)] -= size
    assert len(Packing(np.arange(len(sizes)), sizes, length)) <= 1.02 * np.sum(free < length)


def test_a_packed_row_is_whole_conversations_and_then_padding(packed, stream_of):
    def conversations(source):
        rows = source.ordered(np.arange(source.count(128)), 128)
        assert (np.diff(rows.segments) >= 0).all()
        columns = np.stack([rows.tokens, rows.loss_mask, rows.eos_padding], axis=-1)
        parts = [row[ids == id] for row, ids in zip(columns, rows.segments, strict=True) for id in set(ids)]
        return sorted(part.tolist() for part in parts if part[:, 1].any())

    corpus, plain = packed.open(), replace(packed, pack_conversations=False).open()
    assert conversations(corpus.sources["sft"]) == conversations(plain.sources["sft"])
    assert conversations(corpus.validation) == conversations(plain.validation)
    count, tokens = corpus.sources["sft"].count(128), sum(26 + n % 7 + n % 11 for n in range(200))
    plan = (
        f"at length 128, 200 answers with prompts and EOS padding fill {tokens / count / 128:.1%} of {count} "
    )
    assert plan in stream_of(corpus, seq_len=128).describe() and count < 200 / 3
    assert corpus.fingerprint != plain.fingerprint


def test_an_epoch_holds_each_conversation_once_at_any_lengths(packed, stream_of):
    corpus = packed.open()
    phases = [{"after": 7, "seq_len": 200}, {"after": 12, "seq_len": 64}, {"after": 20, "seq_len": 100}]
    for curriculum in None, Phased(phases):
        stream = stream_of(corpus, curriculum, steps=None, epochs=3, batch_size=1, seq_len=128)
        drawn = [n for step in range(1, stream.steps + 9) for n in numbers(stream.rows(step, range(1)))]
        epochs = np.reshape(drawn[:600], (3, 200))
        assert (np.sort(epochs) == np.arange(200)).all() and (epochs[1] != epochs[2]).any()
        in_run = sum(len(numbers(stream.rows(step, range(1)))) for step in range(1, stream.steps + 1))
        assert in_run == pytest.approx(600, abs=12 if curriculum else 0)


def test_a_row_depends_on_the_seed_step_and_row_alone(packed, stream_of):
    def stream(seed=0):
        return stream_of(packed.open(), Phased([{"after": 3, "seq_len": 200}]), seed=seed, seq_len=128)

    whole = stream()
    batches = {step: whole.rows(step, range(4)).tokens for step in range(1, 30)}
    for step in 29, 4, 1:
        assert np.array_equal(stream().rows(step, range(1, 3)).tokens, batches[step][1:3])
    assert not np.array_equal(stream(seed=1).rows(1, range(4)).tokens, batches[1])


def test_long_conversations_are_cut_or_wait_for_longer_rows(write, stream_of):
    long = [{"prompt": "", "completion": "100" + "a" * 99}, {"prompt": "q" * 70, "completion": "101"}]
    files = Files(str(write("a.jsonl", chat(20) + long)), "bundled:tinyshakespeare", answer_tail=0)
    corpus = replace(files, pack_conversations=True).open()
    stream = stream_of(corpus, batch_size=3 * corpus.sources["sft"].count(64), seq_len=64)
    assert Counter(numbers(stream.rows(1, range(stream.shape(1)[0])))) == dict.fromkeys([*range(20), 100], 3)
    assert "1 of 22 answers are cut and 1 are left out" in stream.describe()
    stream = stream_of(corpus, Phased([{"after": 2, "seq_len": 256}]), batch_size=1, seq_len=64)
    drawn = [n for step in range(1, 9) for n in numbers(stream.rows(step, range(1)))]
    assert sorted(drawn[:22]) == [*range(20), 100, 101]
    with pytest.raises(UserError, match="shortest prompt has 19"):
        stream_of(corpus, Phased([{"after": 2, "seq_len": 256}]), seq_len=16)


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("factorization", [diffusion.WholeRow(), diffusion.Blocks(4), diffusion.NextToken()])
@torch.no_grad()
@pytest.mark.slow
def test_a_conversation_scores_as_it_does_alone(packed, factorization, shift):
    model, row = toy_model(257, shift=shift), packed.open().validation.ordered(np.arange(1), 160)
    masked = row.loss_mask & (np.random.default_rng(0).random((1, 160)) < 0.6)

    def scores(rows, masked):
        """The logits and the loss of each masked token."""
        batch = factorization.batch(rows, masked, np.ones(masked.shape), mask_id=257)
        hidden = model(batch.tokens, batch.positions, batch.visibility and batch.visibility.dense())
        both = [model.logits(hidden[0, batch.scored]), scorer_of(model)(batch)[1][:, None]]
        return torch.cat(both, dim=1)[: masked.sum()]

    alone, offsets = [], set()
    for segment in np.unique(row.segments[row.loss_mask]):
        own = row.segments[0] == segment
        offset = own.argmax() % 4 if isinstance(factorization, diffusion.Blocks) else 0
        tokens, loss_mask, segments, hidden = (
            np.pad(array[:, own], ((0, 0), (offset, 0)))
            for array in (row.tokens, row.loss_mask, row.segments + 1, masked)
        )
        alone.append(scores(Rows(tokens, loss_mask, segments if offset else None), hidden))
        offsets.add(own.argmax() % 4)
    assert len(alone) >= 4 and len(offsets) > 1
    torch.testing.assert_close(scores(row, masked), torch.cat(alone), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(scores(replace(row, segments=None), masked), torch.cat(alone), atol=1e-2)


@pytest.mark.slow
def test_validation_and_evaluate_give_the_likelihood_of_unpacked_rows(packed, tmp_path):
    data = [f"data.path={packed.path}", f"data.val_path={packed.val_path}", "data.pack_conversations=true"]
    tails = ["data.answer_tail=3", "data.vary_tail=false"]
    sizes = ["trainer.seq_len=128", "trainer.eval_tokens=1024", "trainer.steps=3", *tails]
    validated = train(tmp_path / "run", "objective=autoregressive", *data, *sizes)["nelbo"]
    for pack in "true", "false":
        keys = [
            f"checkpoint={tmp_path}/run",
            f"data.path={packed.val_path}",
            f"data.pack_conversations={pack}",
        ]
        result = evaluate.main(compose("evaluate", [*keys, *tails]))
        assert result["nelbo"] == pytest.approx(validated, rel=1e-5)
        assert result["tokens"] == sum(3 + n + 1 for n in range(9))


def test_data_that_is_not_packed_keeps_the_fingerprint_that_checkpoints_hold(write):
    talk = write("chat.jsonl", [{"prompt": "q" * n, "completion": "a" * n} for n in range(1, 11)])
    text = Files(str(write("a.txt", "some text\n" * 9)))
    layouts = (
        Files(str(talk), answer_tail=64, vary_tail=False),
        text,
        replace(text, isolate_documents=True),
        replace(text, document_rows=True),
    )
    stored = ["4589af17ae130aed", "32d0733179fdcb97", "1d4d43efaa9ce65a", "7e25e447a21491fb"]
    assert [files.open().fingerprint[:16] for files in layouts] == stored
    with pytest.raises(UserError, match=r"is for chat records, and data\.path=.*a\.txt has none"):
        replace(text, pack_conversations=True).open()


@pytest.mark.slow
def test_a_dry_run_without_data_plans_with_synthetic_chat_and_a_real_run_is_refused():
    keys = ["data.path=null", "data.vocab_size=155136", "data.pack_conversations=true", "trainer.epochs=4"]
    keys += ["trainer.seq_len=131072", "trainer.batch_size=384"]
    spec = spec_of(*keys, "dry_run=true")
    stream = spec.stream
    assert "data.path is not set, and a real run needs it: random tokens stand in" in spec.corpus.describe()
    assert stream.tokens(stream.steps) == pytest.approx(4 * 60e9, rel=1e-3)
    rows = stream.rows(stream.steps, range(1))
    assert np.array_equal(np.unique(rows.segments[rows.loss_mask]), range(10)) and rows.segments.max() == 10
    assert rows.loss_mask.mean() == pytest.approx(0.99 * 0.75, abs=1e-3) and rows.eos_padding.sum() == 640
    batch = spec.objective.noise(rows, diffusion.Draw(0, 1, range(1), 384), 155_136)
    assert batch.attended == pytest.approx(np.sum(np.bincount(rows.segments[0]) ** 2) / 131_072)
    with pytest.raises(UserError, match=r"data\.path= is required"):
        spec_of(*keys)


@pytest.mark.slow
def test_the_synthetic_corpus_of_slm388_has_its_five_domains_and_sft():
    corpus = spec_of("recipe=slm388", "dry_run=true").corpus
    assert "fineweb-edu     46.5%" in corpus.describe() and "general" not in corpus.sources
    assert sum(source.tokens for source in corpus.sources.values()) == 60e9
