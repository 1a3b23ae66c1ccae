from collections import Counter

import numpy as np
import pytest

from mdlm.data import Files, token_source
from mdlm.errors import UserError

DOCUMENTS = ["a", "bbbbbbb", "cccccccccc", "dd"]
ROWS = ["a$", "bbbbbbb$", "cccccccc", "cc$", "dd$"]


def texts(rows):
    """Padding is a dot, and the end of a document a dollar."""
    shown = np.where(rows.loss_mask, np.where(rows.tokens == 256, ord("$"), rows.tokens), ord("."))
    return [bytes(row).decode() for row in shown.tolist()]


@pytest.mark.parametrize("scanned", [1, 2, 5, 2**22])
def test_each_token_is_in_one_row_with_its_own_document_alone(write, monkeypatch, scanned):
    monkeypatch.setattr(token_source, "_SCANNED", scanned)
    indexed = write("a.jsonl", [{"text": text} for text in DOCUMENTS])
    marked = write("a.bin", np.array([id for text in DOCUMENTS for id in (*text.encode(), 256)], "u2"))
    for path in (indexed, marked):
        source = (
            Files(str(path), tokenizer="bytes", document_rows=True, random_shift=True).open_whole().validation
        )
        rows = source.ordered(np.arange(source.count(8)), 8)
        assert texts(rows) == [row.ljust(8, ".") for row in ROWS]
        assert ((rows.segments == rows.segments[:, :1]) == rows.loss_mask).all()


@pytest.mark.slow
def test_a_shift_is_uniform_over_the_padding_and_the_same_on_any_rank(write, stream_of):
    path, other = write("a.jsonl", [{"text": text} for text in DOCUMENTS]), write("b.txt", "held out")

    def stream(shift, batch_size=3000):
        corpus = Files(
            str(path), str(other), document_rows=True, random_shift=shift, allow_overlap=True
        ).open()
        return stream_of(corpus, batch_size=batch_size, seq_len=8)

    assert Counter(texts(stream(False, 50).rows(1, range(50)))) == {row.ljust(8, "."): 10 for row in ROWS}
    rows = stream(True).rows(1, range(3000))
    counts = Counter(texts(rows))
    assert [counts[("." * n + "dd$").ljust(8, ".")] for n in range(6)] == pytest.approx([100] * 6, abs=35)
    assert Counter(text.strip(".") for text in counts.elements()) == dict.fromkeys(ROWS, 600)
    own = rows.segments[np.arange(3000), rows.loss_mask.argmax(axis=1)]
    assert ((rows.segments == own[:, None]) == rows.loss_mask).all()
    assert texts(stream(True).rows(1, range(7, 30))) == texts(rows)[7:30]


def test_what_cannot_be_laid_out_is_refused(write):
    with pytest.raises(UserError, match=r"Add data\.document_rows=true"):
        Files("a.txt", random_shift=True)
    with pytest.raises(UserError, match=r"data\.document_rows needs the ends of documents"):
        Files(str(write("a.bin", np.arange(99, dtype="u2"))), vocab_size=99, document_rows=True).open()
