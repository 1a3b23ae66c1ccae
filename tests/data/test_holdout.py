"""Validation data is never trained on, wherever its content lies."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mdlm.data import Files
from mdlm.data.holdout import WINDOW, HeldOutText
from mdlm.data.prepare import prepare
from mdlm.errors import UserError
from mdlm.tracking import read_metrics
from tests.toys import train


def prose(seed, length):
    return "".join(np.random.default_rng(seed).choice(list("abcdefgh \n"), length))


def text_of(ids):
    return bytes(id for id in ids if id < 256).decode()


@given(st.integers(0, 2**32), st.integers(0, 200), st.integers(2 * WINDOW - 1, 400))
def test_a_shared_passage_is_found_and_nothing_else(seed, start, length):
    held_out, before, after = np.random.default_rng(seed).integers(50_000, size=(3, 600))
    found = HeldOutText([held_out], None).find(
        np.concatenate([before, held_out[start : start + length], after])
    )
    assert found[600 + WINDOW - 1 : 600 + length - WINDOW + 1].all()
    assert not found[:600].any() and not found[600 + length :].any()


def test_a_copy_of_the_validation_file_is_refused_or_left_out(write, tmp_path, ids_of):
    for name in "train", "val":
        write(f"in/{name}.txt", prose(0, 500))
    files = Files(str(tmp_path / "in"))
    with pytest.raises(UserError, match="100% of the source general is also validation data"):
        files.open()
    with pytest.raises(UserError, match="also validation data"):
        Files(
            str(write("crlf.txt", prose(0, 500).replace("\n", "\r\n"))), str(tmp_path / "in/val.txt")
        ).open()
    assert Files(files.path, allow_overlap=True).open().sources["general"].tokens == 501
    write("in/other.txt", prose(1, 900))
    assert text_of(ids_of(files.open().sources["general"])) == prose(1, 900)


@pytest.mark.parametrize("copy", [prose(0, 9000), "Preface. " + prose(0, 9000)], ids=["same", "edited"])
@pytest.mark.parametrize("prepared", [False, True])
def test_the_held_out_end_of_a_book_is_not_learnt_from_its_copy(write, tmp_path, ids_of, copy, prepared):
    write("in/book (1).txt", copy)
    write("in/book.txt", prose(0, 9000))
    if prepared:
        prepare(str(tmp_path / "in"), str(tmp_path / "out"), "bytes")
    corpus = Files(str(tmp_path / ("out" if prepared else "in"))).open()
    trained, held_out = text_of(ids_of(corpus.sources["general"], 100)), text_of(ids_of(corpus.validation))
    assert prose(0, 9000)[:7000] in trained
    assert not any(held_out[start : start + 20] in trained for start in range(len(held_out) - 20))


@pytest.mark.parametrize("keys", [{}, {"isolate_documents": True}, {"document_rows": True}])
def test_records_of_any_length_are_kept_out_of_every_batch(write, stream_of, keys):
    own = [prose(number, 90) for number in range(40)]
    shared = [
        prose(length, length).upper().replace(" ", "X").replace("\n", "Y") for length in (1, 9, 64, 65, 300)
    ]
    mixed = [{"text": text} for text in np.random.default_rng(0).permutation(own + shared)]
    validation = write("b.jsonl", [{"text": text} for text in shared])
    corpus = Files(str(write("a.jsonl", mixed)), str(validation), **keys).open()
    size = corpus.sources["general"].count(32)
    rows = stream_of(corpus, seq_len=32, batch_size=size).rows(1, range(size))
    assert sorted(text_of(rows.tokens[rows.loss_mask])) == sorted("".join(own))
    assert "is validation data, and not learnt" in corpus.describe()


def test_conversations_of_the_validation_data_are_left_out(write, ids_of):
    chats = [{"prompt": "Count", "completion": f"<{number}>"} for number in range(10)]
    corpus = Files(str(write("a.jsonl", chats)), str(write("b.json", chats[3:5]))).open()
    assert text_of(ids_of(corpus.sources["sft"], 256)).replace(" ", "") == "<0><1><2><5><6><7><8><9>"
    assert "about 20% is validation data" in corpus.describe()


@pytest.mark.parametrize(
    "layout", [lambda text: {"text": text}, lambda text: {"prompt": "?", "completion": text}]
)
def test_a_source_that_was_copied_many_times_holds_out_a_shorter_end_and_learns_the_rest(
    write, ids_of, layout
):
    texts = [f"<{prose(number, 200)}>" for number in range(40)]
    corpus = Files(str(write("a.jsonl", list(map(layout, texts)) * 12))).open()
    (source,) = corpus.sources.values()
    trained = text_of(ids_of(source, 512))
    held_out = text_of(ids_of(corpus.validation, 512))
    assert [text in trained for text in texts[:33]] == [True] * 33
    assert len(held_out) > 1000 and not any(text in trained for text in texts if text in held_out)
    assert "only its last 1.2% is held out" in corpus.describe()


def test_a_source_with_nothing_but_repeats_is_all_trained_on_and_gives_no_validation_data(
    write, tmp_path, ids_of
):
    write("in/facts/a.jsonl", [{"text": "A hen found a key."}] * 50)
    write("in/book/a.txt", prose(0, 999))
    corpus = Files(str(tmp_path / "in")).open()
    assert text_of(ids_of(corpus.sources["facts"])) == "A hen found a key." * 50
    assert text_of(ids_of(corpus.validation)) == prose(0, 999)[900:]
    assert "facts mostly repeats itself, so none of it is held out" in corpus.describe()


def test_one_phrase_over_and_over_is_validated_on_its_end_and_the_plan_says_so(write, ids_of):
    corpus = Files(str(write("a.txt", "abc" * 1000))).open()
    assert text_of(ids_of(corpus.validation)) == "abc" * 100
    assert "measures only how well that is learnt" in corpus.describe()


@pytest.mark.slow
def test_a_run_with_nothing_to_hold_out_finishes_and_reports_no_validation_figure(write, tmp_path):
    data = f"data.path={write('a.jsonl', [{'text': 'A hen found a key.'}] * 50)}"
    assert train(tmp_path / "run", data, "trainer.steps=1") == {
        "nelbo": None,
        "finished": True,
        "stopped_by": None,
    }
    assert [
        key for record in read_metrics(tmp_path / "run") for key in record if key.startswith("val/")
    ] == []
    assert (tmp_path / "run/model/model.safetensors").exists()
