import bz2
import gzip
import json
import lzma
import os

import numpy as np
import pytest
import tokenizers
import transformers
from backports import zstd

from mdlm.data import Files, documents, records
from mdlm.errors import UserError

TEXTS = ["First line\nsecond line", "Grüße, 世界 🎉", 'a "quote" and <|endoftext|>', "line\u2028separator"]
EXPECTED = [id for text in TEXTS for id in [*text.encode(), 256]]
LINES = "".join(json.dumps({"text": text, "id": 1}, ensure_ascii=False) + "\n" for text in TEXTS)
ARRAY = json.dumps([{"text": text} for text in TEXTS], indent=2)


@pytest.fixture
def read(ids_of):
    return lambda path, **keys: ids_of(Files(str(path), **keys).open_whole().validation)


def saved_ways(text):
    plain = text.encode()
    return {
        "clean": plain,
        "crlf": text.replace("\n", "\r\n").encode(),
        "cr": text.replace("\n", "\r").encode(),
        "utf-16 crlf": text.replace("\n", "\r\n").encode("utf-16"),
        "utf-16-be with a mark": ("\ufeff" + text).encode("utf-16-be"),
        **{name: text.encode(name) for name in ("utf-8-sig", "utf-32")},
        "gzip": gzip.compress(plain),
        "bzip2": bz2.compress(plain),
        "xz": lzma.compress(plain),
        "zstd in two frames": zstd.compress(plain[:9]) + zstd.compress(plain[9:]),
    }


@pytest.mark.parametrize("way", saved_ways(""))
def test_every_way_of_saving_gives_the_same_tokens(write, read, way):
    assert read(write("a.jsonl", saved_ways(LINES)[way])) == EXPECTED
    assert read(write("A.JSON", saved_ways(ARRAY)[way])) == EXPECTED
    assert read(write("a.txt", saved_ways(LINES)[way])) == [*LINES.encode(), 256]


@pytest.mark.parametrize(
    "content",
    [
        "\n \n" + LINES.replace("\n", "\n\n\t\n"),
        LINES.rstrip(),
        LINES.replace('"text"', '"Text "'),
        LINES.replace("\n", '\n{}\nnull\n{"text": ""}\n{"text": null}\n', 1),
        LINES.replace("\n", "\n\ufeff", 1),
        "\n".join(json.dumps({"text": text}, indent=1) for text in TEXTS),
        json.dumps(TEXTS),
        ARRAY,
    ],
    ids=["blank lines", "no last line end", "keys", "empty", "joined", "indented", "strings", "array"],
)
def test_layouts_of_records(write, read, content):
    assert read(write("a.jsonl", content)) == EXPECTED


@pytest.mark.parametrize("block", [4, 7, 64])
def test_records_may_straddle_blocks(write, read, monkeypatch, block):
    monkeypatch.setattr("mdlm.data.decoding._BLOCK", block)
    assert read(write("a.json", ARRAY.replace("\n", "\r\n") + " " * block)) == EXPECTED
    assert read(write("a.jsonl", LINES + " " * block)) == EXPECTED


def test_parquet_with_a_named_field(tmp_path, write, read):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path = tmp_path / "a.parquet"
    parquet.write_table(pyarrow.table({"id": range(5), "Body": [*TEXTS, None]}), path, row_group_size=2)
    assert read(path, text_field="Body") == EXPECTED
    assert read(write("b.parquet.gz", gzip.compress(path.read_bytes())), text_field="body") == EXPECTED
    with pytest.raises(UserError, match=r"row 1: the record has no 'text', only id, Body.*text_field"):
        read(path)
    with pytest.raises(UserError, match=r"cut\.parquet is truncated"):
        read(write("cut.parquet", path.read_bytes()[:-9]))


def test_folders_and_globs(write, read, tmp_path):
    for number, text in enumerate(TEXTS):
        write(f"[odd] name/{number // 2}/{number}.txt", text)
    write("[odd] name/README.md", "about")
    write("[odd] name/.cache/x.txt", "hidden")
    write("[odd] name/0/notes.rst", "notes")
    assert read(tmp_path / "[odd] name") == read(tmp_path / "[odd] name/**/*.txt") == EXPECTED
    assert read(tmp_path / "*/*/*.rst") == [*b"notes", 256]


def test_a_separator_splits_a_text_file(write, read):
    path = write("a.txt", "one\r\n\r\ntwo\n\n\n\nthree\n\n")
    assert read(path, separator=r"\n\n") == [*b"one", 256, *b"two", 256, *b"three", 256]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '\n{"text": "cut\n' + LINES, "line 6: not valid JSON"),
        ("a.jsonl", LINES + '{"text": "open"\n' + LINES, "line 5: not valid JSON"),
        ("a.jsonl", LINES + '{"body": "x"}', "line 5: the record has no 'text', only body"),
        ("a.jsonl", LINES + '{"text": [1, 2]}', r"line 5: there is \[1, 2\]"),
        ("a.jsonl", LINES + '{"text": "\\ud83d"}', "line 5: .*half a character"),
        ("a.jsonl", LINES + '{"text": ' + "[" * 100_000, "line 5: .*(nested too deeply|not valid JSON)"),
        ("a.json", ARRAY[:-1], "truncated"),
        ("a.json", ARRAY + ARRAY, "more follows"),
        ("a.txt", "one\ntwo\ncafé au lait".encode("cp1252"), "not valid UTF-8.*two.ncaf.xe9"),
        ("a.txt", " \n", "no text"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("a.txt.gz", gzip.compress(LINES.encode())[:-20], "truncated"),
        ("a.txt.zst", zstd.compress(LINES.encode())[:-5], "truncated"),
        ("a.txt", b"half" + bytes(4096) + b"copied", "only zero bytes"),
        ("a.xlsx", "PK", "not read"),
        ("a.csv", 'id,text\n1,"two\nlines"\n2,a comma, unquoted\n', "line 4: the row has 3 cells"),
        ("a.csv", "id,text\n1,a line end\nunquoted\n", "line 3: the row has 1 cells"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "line 2: unexpected end"),
        ("a.tsv", 'id\ttext\n1\t"Hi," she said\n', "line 2: .* twice"),
        ("a.csv", "question,answer\nWhy?,\n", "no text or answers"),
        ("a.csv", "text,text\na,b\n", "two columns are named 'text'"),
        ("a.arrow", "not Arrow at all", "not Parquet or Arrow"),
        ("a.zip", "PK\x03\x04 and no more", "cannot be unpacked"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 60 else "",
)
def test_broken_files_are_refused_with_file_and_line(write, read, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(write(name, content))


def test_an_endless_record_is_refused(write, read, monkeypatch):
    monkeypatch.setattr(records, "LONGEST_RECORD", 1000)
    with pytest.raises(UserError, match="longer than 1,000"):
        read(write("a.jsonl", '{"text": "' + "a" * 2**20))


def test_the_cache_goes_by_content(write, read, monkeypatch):
    first = write("a.txt", "only tokenised once")
    read(first)
    with monkeypatch.context() as patch:
        patch.delattr(documents.Reader, "pieces")
        assert read(write("elsewhere/b.txt", "only tokenised once")) == [*b"only tokenised once", 256]
    times = first.stat().st_atime_ns, first.stat().st_mtime_ns
    os.utime(write("a.txt", "ONLY tokenised once"), ns=times)
    assert read(first) == [*b"ONLY tokenised once", 256]


def test_a_cache_that_lost_its_shards_is_made_again(write, read, tmp_path, monkeypatch):
    monkeypatch.setenv("MDLM_CACHE", str(tmp_path / "cache"))
    path = write("a.jsonl", LINES)
    read(path)
    next(tmp_path.rglob("*.ds")).unlink()
    assert read(path) == EXPECTED


def test_an_unwritable_cache_names_the_fix(write, read, monkeypatch):
    monkeypatch.setenv("MDLM_CACHE", str(write("a file", "x")))
    with pytest.raises(UserError, match="MDLM_CACHE"):
        read(write("a.txt", "text"))


@pytest.mark.slow
def test_public_records_give_their_published_tokens(shared_data, hub_tokenizer, ids_of):
    tokenizer = hub_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = ids_of(Files(str(shared_data / "c4_sample/data.jsonl")).open_whole(tokenizer).validation)
    assert (len(ids), ids[:4]) == (311_828 + 657, [20990, 2776, 34014, 65])


@pytest.mark.slow
def test_a_long_text_read_in_pieces_gives_nanogpts_ids(shared_data, hub_tokenizer, ids_of):
    corpus = Files("bundled:tinyshakespeare").open_whole(hub_tokenizer("openai-community/gpt2"))
    theirs = [np.fromfile(shared_data / "shards_nanogpt" / name, "u2") for name in ("train.bin", "val.bin")]
    assert ids_of(corpus.validation) == [*np.concatenate(theirs).tolist(), 50256]


@pytest.mark.parametrize("block", [1, 9, 2**18])
def test_a_line_that_spells_the_end_token_ends_a_document(write, read, monkeypatch, block):
    monkeypatch.setattr("mdlm.data.decoding._BLOCK", block + 20)
    end = "\r\n<|endoftext|>\r\n"
    path = write("a.txt", end.lstrip() + end.join(TEXTS) + end + end.strip())
    assert read(path) == EXPECTED
    assert read(path, version=1) == [*path.read_text().encode(), 256]


def test_every_text_of_a_mixed_folder_is_scored(write, read, tmp_path):
    for name in "a.txt", "b.md", "source.txt":
        write(name, name)
    assert read(tmp_path) == [*b"a.txt", 256, *b"b.md", 256, *b"source.txt", 256]


@pytest.mark.slow
def test_documents_are_the_tokens_of_the_tokenizers_call(write, tmp_path, ids_of):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(TEXTS, special_tokens=["<s>", "</s>"], show_progress=False)
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.save(str(tmp_path / "tokenizer.json"))
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json"), eos_token="</s>"
    )
    theirs.save_pretrained(tmp_path / "saved")
    texts = [*TEXTS, "a line of several pieces " * 6000]
    files = Files(
        str(write("a.jsonl", [{"text": text} for text in texts])), tokenizer=str(tmp_path / "saved")
    )
    expected = [id for text in texts for id in [*theirs(text).input_ids, 1]]
    assert expected[0] == 0 and ids_of(files.open_whole().validation) == expected
