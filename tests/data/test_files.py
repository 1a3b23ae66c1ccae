import shutil

import numpy as np
import pytest
import yaml

from mdlm.config.command import CONF
from mdlm.config.instantiate import instantiate
from mdlm.data import Files, load_tokenizer
from mdlm.data.prepare import prepare
from mdlm.errors import UserError

CHAT = [{"instruction": "Say it", "output": str(number)} for number in range(20)]


@pytest.fixture
def corpus_of(write, tmp_path):
    """Each named shard holds 100 times one id: 100, and then one more than the last."""

    def corpus_of(*names, **keys):
        for number, name in enumerate(names):
            write(f"sft_val_root/{name}", np.full(100, 100 + number, "u2"))
        return Files(str(tmp_path / "sft_val_root"), **{"vocab_size": 300} | keys).open()

    return corpus_of


@pytest.fixture
def members(ids_of):
    def members(corpus):
        sources = {**corpus.sources, "validation": corpus.validation}
        return {name: sorted({id - 100 for id in ids_of(source)}) for name, source in sources.items()}

    return members


def test_sources_are_told_from_whole_words_below_the_folder(corpus_of, members):
    corpus = corpus_of(
        *("medieval.bin", "FineWeb_Edu/0.bin", "x/dclm-7.bin", "smoltalk2_0.bin", "sftdata/0.bin"),
        *("dclm_val_0.bin", "val.bin", "Validation/a.bin", "test.bin", ".hidden/a.bin"),
        named_sources=["fineweb-edu", "dclm"],
    )
    assert members(corpus) == {
        **{"general": [0], "fineweb-edu": [1], "dclm": [2], "sft": [3], "sftdata": [4]},
        "validation": [5, 6, 7],
    }
    assert "├── dclm            20.0%  100 tokens (1 headerless uint16 shard)" in corpus.describe()
    assert "Left out, as a test split: test.bin" in corpus.describe()


def test_discovery_can_be_overridden(corpus_of, members):
    rules = {"validation": "b*", "ignore": "tmp", "mine": ["val.bin", "*.bin"]}
    corpus = corpus_of("a.bin", "b.bin", "val.bin", "tmp/x.bin", sources=rules)
    assert members(corpus) == {"mine": [0, 2], "validation": [1]}


def test_weights_name_sources_and_general_takes_the_rest(corpus_of, members):
    weights = {"code": 3, "general": 1, "dclm": 9}
    corpus = corpus_of(
        "code_0.bin", "web/0.bin", "books/0.bin", "val.bin", weights=weights, named_sources=["dclm"]
    )
    assert members(corpus) == {"code": [0], "general": [1, 2], "validation": [3]}
    assert corpus.weights == {"code": 3, "general": 1}


def test_validation_data_is_never_trained_on(corpus_of, members, tmp_path):
    corpus = corpus_of("a.bin", "b.bin", "val.bin", val_path=str(tmp_path / "sft_val_root/b.bin"))
    assert members(corpus) == {"general": [0], "validation": [1]}
    with pytest.raises(UserError, match=r"holds all of data\.path"):
        corpus_of(val_path=str(tmp_path / "sft_val_root"))


@pytest.mark.parametrize(
    ("names", "keys", "message"),
    [
        (["val.bin"], {}, "nothing to train on"),
        (["a.bin"], {"vocab_size": None}, r"up to 100.*data\.vocab_size"),
        (["a.bin"], {"vocab_size": 200, "tokenizer": "bytes"}, "less than the 257"),
        (["a.bin"], {"mask_id": 301}, r"data\.mask_id=301"),
        (["a.bin"], {"sources": {"x": "b*"}}, "matches no file"),
        (["web/a.bin"], {"weights": {"webb": 1}}, "Did you mean web"),
        (["web/a.bin", "code/a.bin"], {"weights": {"web": 1}}, "code has no weight"),
        (["a.bin"], {"isolate_documents": True}, "needs the ends of documents"),
        (["a.bin"], {"val_path": "nowhere"}, r"data\.val_path=nowhere does not exist"),
    ],
)
def test_mistakes_are_refused(corpus_of, names, keys, message):
    with pytest.raises(UserError, match=message):
        corpus_of(*names, **keys)


def test_a_wrong_path_is_an_error(write, tmp_path):
    write("corpus/notes.rst", "text")
    wrong = {"corpsu": "Did you mean .*corpus", "corpus": "holds no data", "corpus/*.txt": "holds no data"}
    for name, message in wrong.items():
        with pytest.raises(UserError, match=message):
            Files(str(tmp_path / name)).open()
    with pytest.raises(UserError, match="holds a password") as error:
        Files("s3://me:secret@bucket/data").open()
    assert "secret" not in str(error.value)


def test_the_held_out_split_is_the_end_and_is_capped(write, ids_of, tmp_path):
    corpus = Files(str(write("a.bin", np.arange(100, 1100, dtype="u2"))), vocab_size=2000).open()
    assert ids_of(corpus.sources["general"]) == list(range(100, 1000))
    assert ids_of(corpus.validation, 7) == ids_of(corpus.validation, 64) == list(range(1000, 1100))
    last = corpus.validation.ordered(np.array([1, 0]), 64)
    assert last.segments.tolist() == [[0] * 36 + [1] * 28, [0] * 64]
    with (tmp_path / "a.bin").open("ab") as file:
        file.truncate(2**30)
    zeros = Files(str(tmp_path / "a.bin"), vocab_size=2000, allow_overlap=True)
    assert zeros.open().validation.tokens == 2**22


def test_chat_is_a_source_of_a_mixture_and_text_beside_shards_is_not(write, corpus_of, stream_of):
    write("sft_val_root/input.txt", "what the shards were made from")
    write("sft_val_root/talk.jsonl", CHAT)
    with pytest.raises(UserError, match=r"talk\.jsonl needs the tokenizer"):
        corpus_of("a.bin")
    corpus = corpus_of("a.bin", tokenizer="bytes", weights={"general": 1, "sft": 1})
    assert "Left out, as text beside shards: input.txt" in corpus.describe()
    rows = stream_of(corpus, seq_len=32).rows(1, range(4))
    assert sorted(rows.loss_mask[:, 0]) == [False, False, True, True]
    held_out = corpus.validation.ordered(np.array([2, 0, 1]), 32)
    assert [bytes(row[25:27].tolist()) for row in held_out.tokens[::2]] == [b"19", b"18"]
    assert held_out.tokens[1, held_out.loss_mask[1]].tolist() == [100] * 10


def test_documents_are_isolated_by_index_or_end_token(write, stream_of):
    texts = ["a" * length for length in (5, 30, 2, 11, 7)]
    bare = np.array([id for text in texts for id in [*text.encode(), 256]], "u2")
    for path in write("a.jsonl", [{"text": text} for text in texts]), write("a.bin", bare):
        files = Files(
            str(path), val_path="bundled:tinyshakespeare", tokenizer="bytes", isolate_documents=True
        )
        rows = stream_of(files.open(), batch_size=12).rows(1, range(12))
        assert np.array_equal(np.diff(rows.segments), rows.tokens[:, :-1] == 256)


def test_tokens_that_equal_the_mask_are_counted_and_not_scored(write, stream_of):
    path = write("a.bin", np.tile(np.array([100, 101, 102, 299], "u2"), 100))
    corpus = Files(str(path), vocab_size=300, mask_id=299).open()
    for rows in stream_of(corpus).rows(1, range(4)), corpus.validation.ordered(np.array([0]), 16):
        assert np.array_equal(rows.loss_mask, rows.tokens != 299)
    assert "equal the mask id (100 in a sample)" in corpus.describe()


def test_the_fingerprint_follows_the_tokens_and_not_the_path(write):
    def fingerprint(name, content, **keys):
        return Files(str(write(name, content)), tokenizer="bytes", **keys).open().fingerprint

    ids = np.random.default_rng(0).integers(20, 220, 200_000, "u2")
    edited = np.where(np.arange(200_000) == 77_777, 19, ids).astype("u2")
    assert fingerprint("a.bin", ids) == fingerprint("moved/b.bin", ids) != fingerprint("a.bin", edited)
    assert fingerprint("a.txt", "one\n" * 9) == fingerprint("b.txt", "one\r\n" * 9)
    changes = [{}, {"val_fraction": 0.2}, {"isolate_documents": True}, {"mask_id": 0}]
    assert len({fingerprint("a.bin", ids, **keys) for keys in changes}) == 4


def test_the_default_option_is_the_constructors_default():
    option = yaml.safe_load((CONF / "data/files.yaml").read_text())
    files = instantiate(option, "data")
    assert files == Files(
        "bundled:tinyshakespeare", named_sources=option["named_sources"], pack_conversations=None
    )
    assert option.keys() - {"_target_"} == vars(files).keys()
    assert files.open().tokenizer.fingerprint == load_tokenizer("bytes").fingerprint


class TestStaging:
    @pytest.fixture
    def staged(self, write, tmp_path, ids_of):
        write("mount/a.ds", np.arange(100, 200, dtype="u2"))
        write("mount/a.ds.index", np.array([40, 100], "u8"))
        files = Files(str(tmp_path / "mount"), vocab_size=300, stage_dir=str(tmp_path / "local"))
        return lambda: ids_of(files.open_whole().validation)

    def test_the_copy_is_read_and_made_once(self, staged, tmp_path):
        assert staged() == list(range(100, 200))
        (copy,) = tmp_path.glob("local/**/a.ds")
        assert copy.with_suffix(".ds.index").exists()
        copy.write_bytes(np.arange(200, 300, dtype="u2").tobytes())
        assert staged() == list(range(200, 300))

    def test_a_stale_or_short_copy_is_replaced(self, staged, write, tmp_path):
        staged()
        write("mount/a.ds", np.full(100, 123, "u2"))
        assert staged() == [123] * 100
        (copy,) = tmp_path.glob("local/**/a.ds")
        copy.write_bytes(copy.read_bytes()[:50])
        assert staged() == [123] * 100

    def test_a_deleted_loss_mask_is_not_read_from_its_copy(self, staged, write):
        loss_mask = write("mount/a.ds.loss", (np.arange(100) < 3).astype("u1"))
        assert staged() == [100, 101, 102]
        loss_mask.unlink()
        assert staged() == list(range(100, 200))

    def test_too_little_room_is_refused_before_copying(self, staged, tmp_path, monkeypatch):
        usage = shutil.disk_usage(tmp_path)._replace(free=10)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
        with pytest.raises(UserError, match=r"needs 0\.0 GB.*data\.stage_dir"):
            staged()
        assert not list(tmp_path.glob("local/**/*a.ds*"))


def test_ordinary_mistakes_are_named(write, tmp_path):
    text, talk = str(write("a.txt", "some text")), str(write("a.jsonl", [{"messages": [{"role": "user"}]}]))
    digits = write("raw/train-images-idx3-ubyte", b"\0\0\x08\x03")
    mistakes = {
        "Images are read by": Files(str(digits)),
        "holds no data.*Images are read by": Files(str(digits.parent)),
        "only image, label.*data=mnist": Files(str(write("b.jsonl", [{"image": 1, "label": 2}]))),
        r"is a \.png file": Files(str(write("a.png", b"\x89PNG\0\0")), vocab_size=2**16),
        "only describes a shard": Files(str(write("a.ds.index", np.arange(9))), vocab_size=9),
        "leave text_field unset": Files(talk, text_field="messages"),
        "cannot be read as a tokenizer": Files(text, tokenizer=str(write("tokenizer.model", b"\x80"))),
        "tokenizer ~no-user/t does not exist": Files(text, tokenizer="~no-user/t"),
        "stage_dir=~no-user names no folder": Files(text, stage_dir="~no-user"),
    }
    for message, files in mistakes.items():
        with pytest.raises(UserError, match=message):
            files.open()
    outputs = {f"{text}/out": "cannot be written", "s3://me:secret@b": r"=s3://\.\.\. is an", "": "no folder"}
    for output, message in outputs.items():
        with pytest.raises(UserError, match=f"output.*{message}"):
            prepare(str(tmp_path / "not looked for"), output, "bytes")


def test_the_plan_shows_what_could_pass_unnoticed(write, tmp_path):
    write("in/README.txt", "eins zwei")
    write("in/target.txt", "one two three")
    plan = Files(str(tmp_path / "in"), text_field="body", separator="--").open().describe()
    assert "not data: README.txt" in plan and "text_field has no effect" in plan and "separator" not in plan
    shard = write("a.bin", np.array(list(b"Once upon a time"), "u2"))
    plan = Files(str(shard), tokenizer="bytes", separator="--").open().describe()
    assert "a.bin reads: 'Once upon a time'" in plan and "separator has no effect" in plan


def test_shards_whose_metadata_names_another_tokenizer_are_refused(write, tmp_path):
    text = str(write("a.txt", "some words and some more words " * 9))
    for name in "bytes", "bpe":
        prepare(text, str(tmp_path / name), name)
        shutil.copytree(tmp_path / name / "general", tmp_path / "bare" / name)
    bpe, by_bytes = load_tokenizer(tmp_path / "bpe"), Files(str(tmp_path / "bare/bytes"))
    with pytest.raises(UserError, match=r"00000\.ds was made with the tokenizer bytes"):
        by_bytes.open_whole(inherited=bpe)
    assert by_bytes.open_whole(inherited=load_tokenizer("bytes")).validation.tokens == 280
    with pytest.raises(
        UserError, match="was made with the tokenizer bpe"
    ):  # which BPE, only the user can say
        Files(str(tmp_path / "bare/bpe")).open_whole(inherited=bpe)
    assert Files(str(tmp_path / "bare/bpe"), tokenizer=str(tmp_path / "bpe")).open_whole().validation.tokens
