import json
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mdlm.data import Files, open_shard, tokenise
from mdlm.data.prepare import prepare
from mdlm.data.tokenise import ShardWriter
from mdlm.errors import UserError

RECORDS = [{"text": f"document {number} " * 5} for number in range(60)]


@pytest.fixture
def run(write, tmp_path):
    write("in/a.jsonl", RECORDS[:30])
    write("in/b.jsonl", RECORDS[30:])
    return lambda output="out", **keys: prepare(
        str(tmp_path / "in"), str(tmp_path / output), **{"tokenizer": "bytes", "shard_tokens": 500} | keys
    )


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.slow
def test_the_command_makes_shards_that_need_only_their_path(write, tmp_path, ids_of):
    write("a, b/dclm/0.jsonl", RECORDS)
    write("a, b/val.txt", "held out")
    write("a, b/talk.json", [{"instruction": "Hi", "output": "Yo"}])
    assert (
        prepare(f"{tmp_path}/a, b", f"{tmp_path}/a, b/out", "bytes", named_sources=["dclm"]).documents == 62
    )
    command = [sys.executable, "-m", "mdlm.prepare", f"input={tmp_path}/a, b", "tokenizer=bytes"]
    again = subprocess.run([*command, f"output={tmp_path}/a, b/out"], capture_output=True, text=True)
    assert again.returncode == 0 and "documents 60" in again.stdout, again.stderr
    corpus, direct = Files(str(tmp_path / "a, b/out")).open(), Files(str(tmp_path / "a, b/dclm")).open_whole()
    assert (corpus.tokenizer.name, list(corpus.sources)) == ("bytes", ["dclm", "sft"])
    assert ids_of(corpus.sources["dclm"]) == ids_of(direct.validation)
    assert ids_of(corpus.sources["sft"])[:3] == [*b"Yo", 256]
    assert ids_of(corpus.validation) == [*b"held out", 256]


def test_shards_and_manifest(run, tmp_path):
    manifest = run()
    ids = np.concatenate([open_shard(path)[:] for path in sorted(tmp_path.glob("out/*/*.ds"))])
    assert ids.tolist() == [id for record in RECORDS for id in [*record["text"].encode(), 256]]
    stored = json.loads((tmp_path / "out/manifest.json").read_text())
    assert len(manifest.shards) > 5
    assert [stored[key] for key in ("tokenizer", "dtype", "tokens", "documents")] == [
        "bytes",
        "uint16",
        len(ids),
        60,
    ]


@pytest.mark.parametrize("documents", [3, 25, 45])
def test_an_interrupted_run_continues_to_the_same_bytes(run, tmp_path, monkeypatch, documents):
    run("straight")
    add, ended = ShardWriter.add, []

    def counting(writer, tokens):
        ended.append(writer)
        if len(ended) == documents:
            raise KeyboardInterrupt
        add(writer, tokens)

    monkeypatch.setattr(ShardWriter, "add", counting)
    with pytest.raises(KeyboardInterrupt):
        run()
    with pytest.raises(UserError, match=r"not finished|holds no data"):
        Files(str(tmp_path / "out")).open()
    run()
    assert contents(tmp_path / "out") == contents(tmp_path / "straight")
    assert len(ended) <= 60 + 9  # at most one shard was made twice


def test_mending_a_broken_record_keeps_the_earlier_files_shards(run, write, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenise, "_BATCH_CHARACTERS", 100)
    write("in/b.jsonl", [*RECORDS[30:], {"body": "x"}])
    with pytest.raises(UserError, match=r"b\.jsonl, line 31"):
        run()
    written = (tmp_path / "out/general/00000.ds").stat().st_mtime_ns
    write("in/b.jsonl", RECORDS[40:])
    run(), run("straight")
    assert (tmp_path / "out/general/00000.ds").stat().st_mtime_ns == written
    assert contents(tmp_path / "out") == contents(tmp_path / "straight")


def test_nothing_is_overwritten(run, write, tmp_path):
    write("mine/manifest.json", "{}")
    with pytest.raises(UserError, match="holds other files"):
        run("mine")
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["manifest.json"]
    run()
    before = contents(tmp_path / "out")
    with pytest.raises(UserError, match="other settings"):
        run(shard_tokens=100)
    write("in/b.jsonl", RECORDS)
    with pytest.raises(UserError, match="other input"):
        run()
    assert contents(tmp_path / "out") == before


def test_prepared_data_is_held_against_its_manifest(run, write, tmp_path):
    run()
    prepare(str(write("other.txt", "other words " * 9)), str(tmp_path / "other"), "bpe")
    files, manifest = Files(str(tmp_path / "out")), tmp_path / "out/manifest.json"
    with pytest.raises(UserError, match="prepared with the tokenizer bytes"):
        Files(files.path, tokenizer=str(tmp_path / "other")).open()
    (tmp_path / "out/general/00002.ds").unlink()
    with pytest.raises(UserError, match=r"00002\.ds .* is missing"):
        files.open()
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(UserError, match=r"version 2.*Upgrade"):
        files.open()
    manifest.write_text(manifest.read_text()[:100])
    with pytest.raises(UserError, match=r"manifest\.json is damaged"):
        files.open()


@pytest.mark.slow
def test_memory_does_not_grow_with_one_long_file(write, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenise, "_BATCH_CHARACTERS", 2**18)
    path = write("long.txt", "some words and a line\n" * 2**20)
    tracemalloc.start()
    manifest = prepare(str(path), str(tmp_path / "out"), "bytes", shard_tokens=10**7)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (manifest.tokens, manifest.documents) == (path.stat().st_size + 1, 1)
    assert peak < path.stat().st_size / 4


def test_many_may_open_the_same_text_at_once(write, ids_of):
    files = Files(str(write("a.txt", "opened by every rank " * 999)))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: ids_of(files.open_whole().validation), range(4)))
    assert results == [[*b"opened by every rank " * 999, 256]] * 4
