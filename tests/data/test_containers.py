"""The same records give the same tokens, whatever holds them."""

import csv
import json
import shutil
import tarfile
import zipfile

import datasets
import fsspec
import numpy as np
import pyarrow
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

from mdlm.data import Files
from mdlm.data.prepare import prepare
from mdlm.errors import UserError

pytestmark = pytest.mark.slow

# What a reader that infers types, or splits lines by itself, would change.
TRAPS = [
    "NA",
    "null",
    "nan",
    "007",
    "1e3",
    "true",
    "2024-01-01",
    "2024-01-01T00:00:00",
    " padded ",
    "a,b;c\td",
]
TRAPS += [
    '"quoted" text',
    "two\nlines",
    "dos\r\nline",
    "\ufeffmark",
    "a\u2028b",
    "<|endoftext|>",
    "[1, 2]",
    "=1+1",
]
TEXTS = st.sampled_from(TRAPS) | st.text("aN1.,;|\t\r\n \"'\\[{é世🎉", min_size=1).filter(str.strip)


def write_table(path, records, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list({key: 0 for record in records for key in record}), **dialect)
        writer.writeheader()
        for record in records:
            writer.writerow(
                {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in record.items()}
            )


def saved_in_every_format(folder, records):
    """Each format's own library writes it."""
    (folder / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / "a.json").write_text(json.dumps(records, indent=1, ensure_ascii=False), encoding="utf-8")
    write_table(folder / "a.csv", records)
    write_table(folder / "semicolons.csv", records, "utf-8-sig", delimiter=";")
    write_table(folder / "a.tsv", records, "utf-16", delimiter="\t")
    table = pyarrow.Table.from_struct_array(pyarrow.array(records))
    parquet.write_table(table, folder / "a.parquet", row_group_size=2)
    feather.write_feather(table, folder / "a.arrow")
    datasets.Dataset(table, fingerprint="0").save_to_disk(folder / "saved")
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        archive.write(folder / "a.parquet", "inner/a.parquet")
    with tarfile.open(folder / "a.tar.gz", "w:gz") as archive:
        archive.add(folder / "saved", "saved")
    return sorted(folder.iterdir())


def tokens_of(path, **keys):
    """All ids, and which of them are scored."""
    shards = Files(str(path), tokenizer="bytes", **keys).open_whole().validation.shards
    ids, scored = shards.read(0, len(shards))
    return ids.tolist(), scored.tolist()


def documents(*texts):
    return [id for text in texts for id in [*text.encode(), 256]]


@settings(max_examples=5)
@given(st.lists(TEXTS, min_size=1, max_size=5), st.booleans())
@example(TRAPS, False)
@example(TRAPS, True)
@example(["2024-01-01", "2025-02-02"], True)
def test_text_is_as_written_in_every_format(tmp_path_factory, texts, has_ids):
    records = [{"text": text} | ({"id": number} if has_ids else {}) for number, text in enumerate(texts)]
    for path in saved_in_every_format(tmp_path_factory.mktemp("formats"), records):
        assert tokens_of(path)[0] == documents(*texts), path.name


def call(**arguments):
    function = {"arguments": arguments, "name": "f"}  # some versions of pyarrow sort a struct's keys
    return {"role": "assistant", "content": "", "tool_calls": [{"function": function, "type": "function"}]}


@settings(max_examples=3)
@given(st.lists(TEXTS, min_size=1, max_size=3), st.booleans())
@example(TRAPS, False)
@example(TRAPS, True)
def test_chat_is_the_same_in_every_format(tmp_path_factory, texts, as_messages):
    records = [{"prompt": text, "completion": text} for text in texts]
    records += [
        {"prompt": "a", "completion": "bad", "label": False},
        {"prompt": "b", "completion": "c", "system": "d"},
    ]
    if as_messages:
        answers = [{"role": "assistant", "content": text} for text in texts]
        answers += [
            call(day="2024-01-01"),
            call(count=3),
            {"role": "assistant", "content": "bad", "weight": 0},
        ]
        records = [{"messages": [{"role": "user", "content": "Go"}, answer]} for answer in answers]
    paths = saved_in_every_format(tmp_path_factory.mktemp("formats"), records)
    ids, scored = expected = tokens_of(paths[0])
    answers = bytes(id for id in np.array(ids)[scored] if id < 256).decode()
    assert all(text.strip() in answers for text in texts) and "bad" not in answers.replace("".join(texts), "")
    assert ('{"day": "2024-01-01"}' in answers and '{"count": 3}' in answers) == as_messages
    for path in paths[1:]:
        assert tokens_of(path) == expected, path.name


def test_a_column_of_json_keeps_each_records_own_keys_and_numbers(write, tmp_path):
    turns = [[{"role": "user", "content": "Go"}, each] for each in (call(a=1, b=0.1), call(b=2, a="x"))]
    column = pyarrow.array([json.dumps(each) for each in turns], pyarrow.json_())
    parquet.write_table(pyarrow.table({"messages": column}), tmp_path / "a.parquet")
    assert tokens_of(tmp_path / "a.parquet") == tokens_of(
        write("a.jsonl", [{"messages": each} for each in turns])
    )


@pytest.mark.parametrize(
    "content",
    [
        "sep=;\r\nid;text\r\n1;a, b\r\n2;c\r\n",
        '\n Text ,,\n"a, b",,\n,,\nc,,\n',
        "text\na, b\n\nc",
        'text\r"a, b"\rc\r',
        'id, text\n1, "a, b"\n  \n2, c\n',
    ],
)
def test_tables_as_spreadsheets_save_them(write, content):
    assert tokens_of(write("a.csv", content))[0] == documents("a, b", "c")


def test_keys_map_columns(write):
    theirs = write("a.csv", "ask,reply\nWhy?,So.\n")
    ours = write("a.jsonl", [{"prompt": "Why?", "completion": "So."}])
    assert tokens_of(theirs, columns={"prompt": "ask", "completion": "reply"}) == tokens_of(ours)
    assert tokens_of(theirs, columns={"text": "reply"})[0] == documents("So.")
    with pytest.raises(UserError, match=r"a\.csv, line 2: .*only ask, reply.*data\.columns"):
        tokens_of(theirs)
    with pytest.raises(UserError, match="has no 'prompt', only ask, reply"):
        tokens_of(theirs, columns={"ask": "prompt"})


def test_input_ids_are_trained_on_as_they_are(tmp_path_factory):
    padded = [{"input_ids": [5, 6, 256, 0], "attention_mask": [1, 1, 1, 0]}, {"input_ids": [7]}]
    for path in saved_in_every_format(tmp_path_factory.mktemp("formats"), padded):
        assert tokens_of(path) == ([5, 6, 256, 7], [True] * 4), path.name
    masked = [
        {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]},
        {"input_ids": [8, 9], "completion_mask": [0, 1]},
    ]
    for path in saved_in_every_format(tmp_path_factory.mktemp("formats"), masked):
        assert tokens_of(path) == ([5, 6, 7, 8, 9], [False, True, True, False, True]), path.name


@pytest.mark.parametrize(
    ("record", "tokenizer", "message"),
    [
        ({"input_ids": [1, 257]}, "bytes", "line 1: input_ids holds 257"),
        ({"input_ids": [1, 2.5]}, "bytes", "line 1: input_ids must be a list of integers"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "bytes", "line 1: labels must repeat input_ids"),
        ({"input_ids": [1, 2]}, None, r"Set data\.tokenizer"),
        ({"input_ids": [1, 2]}, "bpe", "holds token ids"),
    ],
)
def test_input_ids_that_cannot_be_honoured_are_refused(write, record, tokenizer, message):
    with pytest.raises(UserError, match=message):
        Files(str(write("a.jsonl", [record])), tokenizer=tokenizer).open_whole()


def test_a_chat_record_of_3_mb_is_refused_before_it_is_tokenised(write):
    with pytest.raises(UserError, match=r"a\.jsonl, line 1: .*the limit is"):
        tokens_of(write("a.jsonl", [{"prompt": "Say", "completion": "word " * 600_000}]))


def test_a_saved_dataset_gives_its_splits_and_not_the_caches_beside_them(tmp_path, ids_of):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "validation", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda record: {"text": "mapped"})
    assert len(list(tmp_path.glob("train/*.arrow"))) == 2
    corpus = Files(str(tmp_path)).open()
    assert [ids_of(source) for source in corpus.sources.values()] == [documents("train")]
    assert ids_of(corpus.validation) == tokens_of(tmp_path)[0] == documents("validation")


def test_archives_in_a_folder_keep_their_splits(write, tmp_path, ids_of):
    for name in "train", "val", "test":
        write(f"packed/{name}.md", name)
    shutil.make_archive(tmp_path / "corpus/books", "zip", tmp_path / "packed")
    write("corpus/loose.txt", "loose")
    corpus = Files(str(tmp_path / "corpus")).open()
    assert ids_of(corpus.sources["general"]) == documents("train", "loose")
    assert ids_of(corpus.validation) == documents("val")
    assert "a test split: books.zip/test.md" in corpus.describe()


def test_a_member_cannot_leave_its_archive(write, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(write("a.txt", "text"), "../../outside.txt")
    with pytest.raises(UserError, match=r"a\.tar cannot be unpacked"):
        tokens_of(tmp_path / "a.tar")


def test_an_object_store_is_read_as_a_folder_is(write, tmp_path, ids_of):
    store = fsspec.filesystem("memory")
    address = f"memory://{tmp_path.name}"
    store.pipe({f"{address}/text/{name}.txt": name.encode() for name in ("a", "b", "val")})
    assert ids_of(Files(f"{address}/text").open().sources["general"]) == documents("a", "b")
    store.pipe(f"{address}/text/a.txt", b"A")
    assert tokens_of(f"{address}/text/?.txt")[0] == documents("A", "b")
    assert tokens_of(f"{address}/text/b.txt")[0] == documents("b")

    prepare(str(write("a.jsonl", [{"prompt": "a", "completion": "b"}])), str(tmp_path / "out"), "bytes")
    store.put(str(tmp_path / "out"), f"{address}/shards", recursive=True)
    for path in "shards", "shards/sft/00000.ds":
        assert tokens_of(f"{address}/{path}") == tokens_of(tmp_path / "out")
    with pytest.raises(UserError, match="does not exist"):
        tokens_of(f"{address}/absent")
    with pytest.raises(UserError, match="Protocol not known"):
        Files("s4://bucket/text").check_paths()
