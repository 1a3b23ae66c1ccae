import json

import pytest

from mdlm.data import Files, load_tokenizer
from mdlm.data.bpe import suitable_vocab_size
from mdlm.data.prepare import prepare
from mdlm.errors import UserError
from tests.toys import ROOT

TEXT = (ROOT / "mdlm/assets/tinyshakespeare.txt").read_text()[:40_000]
HELD_OUT_WORD = " zqxjvk"


@pytest.mark.parametrize("layout", ["one file", "records", "validation file"])
def test_a_bpe_never_sees_validation_text(tmp_path, layout):
    held_out = HELD_OUT_WORD * 600
    if layout == "one file":
        (tmp_path / "book.txt").write_text(TEXT + held_out)
    elif layout == "records":
        records = [json.dumps({"text": text}) for text in [*TEXT.split("\n\n"), held_out]]
        (tmp_path / "book.jsonl").write_text("\n".join(records))
    else:
        (tmp_path / "train.txt").write_text(TEXT)
        (tmp_path / "val.txt").write_text(held_out)
    tokenizer = Files(str(tmp_path), tokenizer="bpe", vocab_size=600).open().tokenizer
    assert tokenizer.vocab_size == 600
    assert len(tokenizer.encode(" the")) == 1
    assert len(tokenizer.encode(HELD_OUT_WORD)) == len(HELD_OUT_WORD)
    assert tokenizer.decode(tokenizer.encode("naïve 日本語\r\n")) == "naïve 日本語\r\n"


def test_prepare_trains_the_same_bpe_as_train(tmp_path):
    (book := tmp_path / "book.txt").write_text(TEXT)
    prepare(str(book), str(tmp_path / "shards"), "bpe", vocab_size=400)
    direct = Files(str(book), tokenizer="bpe", vocab_size=400).open()
    assert load_tokenizer(tmp_path / "shards").fingerprint == direct.tokenizer.fingerprint
    with pytest.raises(UserError, match="holds token ids"):
        Files(str(tmp_path / "shards"), tokenizer="bpe").open()


def test_a_text_with_few_pairs_gets_no_unused_ids(tmp_path):
    (book := tmp_path / "book.txt").write_text("ab " * 1000)
    assert Files(str(book), tokenizer="bpe", vocab_size=8192).open().vocabulary.size < 270


def test_the_vocabulary_grows_with_the_corpus():
    assert [suitable_vocab_size(size) for size in (10**3, 10**6, 10**9, 10**12)] == [512, 4096, 32768, 32768]
