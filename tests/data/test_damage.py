"""A shard that is not as it was written is never trained on."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from mdlm.data import Files, open_shard
from mdlm.data.prepare import prepare
from mdlm.errors import UserError

TEXT = "".join(f"{number} is a number.\n" for number in range(9000))
RELEASED = Path(__file__).parents[1] / "released/v1"


def zero(path, start, size):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(size))


@pytest.fixture(params=["prepared", "cached"])
def stored(request, write, tmp_path, monkeypatch):
    """The data, its shard, and the call that makes the shard."""
    monkeypatch.setenv("MDLM_CACHE", str(tmp_path / "cache"))
    text, output = str(write("a.txt", TEXT)), str(tmp_path / "out")
    files = Files(output if request.param == "prepared" else text)

    def make():
        return prepare(text, output, "bytes") if request.param == "prepared" else files.open()

    make()
    return files, next(tmp_path.rglob("*.ds")), make


def test_zeroed_bytes_are_named_and_the_advice_mends_them(stored, ids_of):
    files, shard, make = stored
    zero(shard, 30_001, 3)  # between the windows that opening looks at
    with pytest.raises(UserError, match=f"{shard} is damaged.*delete {shard} and"):
        ids_of(files.open_whole().validation)
    shard.unlink()
    make()
    assert ids_of(files.open_whole().validation) == [*TEXT.encode(), 256]


@pytest.mark.parametrize("suffix", [".ds", ".ds.index", ".ds.loss", ".ds.answers", ".ds.checksums"])
def test_every_file_of_a_chat_shard_is_checked(write, tmp_path, ids_of, suffix):
    chat = write("a.jsonl", [{"prompt": f"{number}?", "completion": "Yes."} for number in range(9)])
    prepare(str(chat), str(tmp_path / "out"), "bytes")
    path = tmp_path / f"out/sft/00000{suffix}"
    content = bytearray(path.read_bytes())
    content[8] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match=r"00000\.ds.* is damaged"):
        ids_of(Files(str(tmp_path / "out")).open_whole().validation)


@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 1000), lambda path: zero(path, 5000, 9)])
def test_a_change_during_the_run_is_named(stored, write, ids_of, harm):
    files, shard, _ = stored
    foreign = write("a.bin", np.arange(9000, dtype="u2") % 200 + 20)
    os.utime(foreign, (0, 0))
    for data, path in (files, shard), (Files(str(foreign), vocab_size=300), foreign):
        source = data.open_whole().validation
        ids_of(source)
        harm(path)
        with pytest.raises(UserError, match=str(path)):
            ids_of(source)


def test_checksums_outlast_a_touch_but_not_another_shard_in_its_place(stored, write, tmp_path, ids_of):
    files, shard, _ = stored
    source = files.open_whole().validation
    for file in shard.parent.iterdir():
        os.utime(file, (0, 0))
    assert ids_of(source) == [*TEXT.encode(), 256]
    prepare(str(write("b.txt", TEXT.upper())), str(tmp_path / "other"), "bytes")
    shutil.copytree(tmp_path / "other/general", shard.parent, dirs_exist_ok=True)
    with pytest.raises(UserError, match=f"{shard} is damaged"):
        ids_of(source)


def test_lost_checksums_are_missed(write, tmp_path):
    prepare(str(write("a.txt", TEXT)), str(tmp_path / "out"), "bytes")
    (tmp_path / "out/general/00000.ds.checksums").unlink()
    with pytest.raises(UserError, match=r"00000\.ds or a file beside it is not as"):
        Files(str(tmp_path / "out")).open()


def test_shards_without_checksums_open():
    shard = open_shard(RELEASED / "shards/general/00000.ds")
    assert shard[:].tolist() == [*(RELEASED / "corpus/text.txt").read_bytes(), 256]
    assert Files(str(RELEASED / "shards")).open_whole().validation.tokens == len(shard)
