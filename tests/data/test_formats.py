import itertools
import re
import shutil
import struct

import numpy as np
import pytest

from mdlm.data import Files, open_shard
from mdlm.errors import UserError

IDS = np.random.default_rng(0).integers(50_000, size=3000)
# file: the vocabulary's size
PUBLIC = {
    "shards_datatrove/gpt2/c4_00000_unshuffled.ds": 50257,
    "shards_datatrove/llama3/c4_00000_unshuffled.ds": 128256,
    "shards_llmc/gpt2/tiny_shakespeare_train.bin": 50257,
    "shards_llmc/gpt2/tiny_shakespeare_val.bin": 50257,
    "shards_llmc/llama3/tiny_shakespeare_val.bin": 128256,
    "shards_megatron/meg-gpt2-openwebtext_text_document.bin": 5000,
    "shards_megatron/ag_news_prompt_inputs_document.bin": 250680,
    "shards_nanogpt/train.bin": 50257,
    "shards_nanogpt/val.bin": 50257,
    "shards_olmo/gpt2/part-0-00000.npy": 50257,
    "shards_olmo/llama3/part-0-00000.npy": 128256,
    "shards_olmo/sample-tokens.npy": 100352,
    "shards_olmo/minimal_data.npy": 51,
}


def published(shared_data, name):
    """The file's row in its folder's SOURCE.md: dtype, tokens, documents, first ids, largest id, sum."""
    folder, _, inner = name.partition("/")
    row = re.search(rf"\| `{inner}` \| (u?int.*)", (shared_data / folder / "SOURCE.md").read_text())
    return [cell.strip().replace(",", "") for cell in row[1].split("|")[:6]]


@pytest.mark.parametrize("name", PUBLIC)
def test_public_shards_give_their_published_values(shared_data, name):
    dtype, tokens, _, first, largest, total = published(shared_data, name)
    shard = open_shard(shared_data / name, vocab_size=PUBLIC[name])
    assert (shard.dtype, len(shard)) == (dtype, int(tokens))
    assert shard[:8].tolist() == [int(id) for id in first.split()]
    assert (shard[:].max(), shard[:].sum(dtype=np.int64)) == (int(largest), int(total))


@pytest.mark.parametrize("name", PUBLIC)
def test_public_shards_give_rows_with_their_published_documents(shared_data, stream_of, name):
    _, tokens, documents, first, *_ = published(shared_data, name)
    files = Files(str(shared_data / name), vocab_size=PUBLIC[name], isolate_documents=documents != "unmarked")
    rows = stream_of(files.open(), seq_len=256).rows(3, range(4))
    assert rows.tokens.shape == (4, 256) and rows.loss_mask.all()
    whole = files.open_whole().validation.ordered(np.array([0]), int(tokens))
    if documents != "unmarked":
        # llm.c's count is of separators, and its training shard begins inside a document.
        begins_inside = "llmc" in name and int(first.split()[0]) < 50256
        assert whole.segments.max() + 1 == int(documents) + begins_inside


def test_megatron_documents_have_their_published_lengths(shared_data):
    prefix = shared_data / "shards_megatron/ag_news_prompt_inputs_document"
    source = Files(str(prefix), vocab_size=250680, isolate_documents=True).open_whole().validation
    rows = source.ordered(np.array([0, 1]), 100)
    assert np.bincount(rows.segments[0]).tolist() == [47, 53]
    assert np.bincount(rows.segments[1]).tolist() == [11, 59, 30]


@pytest.mark.parametrize("name", [name for name in PUBLIC if not re.search("nanogpt|sample-tokens", name)])
@pytest.mark.parametrize("keep", [lambda size: size - 4, lambda size: size // 2], ids=["end", "half"])
def test_a_truncated_shard_is_refused_by_name(shared_data, tmp_path, name, keep):
    original = shared_data / name
    for file in original.parent.glob(original.name.split(".")[0] + ".*"):
        shutil.copyfile(file, tmp_path / file.name)
    copy = tmp_path / original.name
    copy.write_bytes(original.read_bytes()[: keep(original.stat().st_size)])
    with pytest.raises(UserError, match=f"{original.name} is truncated"):
        open_shard(copy)


@pytest.mark.parametrize("order", "CF")
def test_numpy_files_of_any_integer_type_and_shape(tmp_path, order):
    dtypes = ["u1", "i2", ">u2", "u4", ">i4", "i8", "u8"]
    for number, (dtype, shape) in enumerate(itertools.product(dtypes, [(3000,), (30, 100), (3, 10, 100)])):
        np.save(path := tmp_path / f"{number}.npy", (IDS % 100).reshape(shape).astype(dtype, order=order))
        shard = open_shard(path, vocab_size=100)
        assert len(shard) == 3000 and shard[95:1234].tolist() == (IDS % 100)[95:1234].tolist(), (dtype, shape)


def test_an_array_in_fortran_order_outlasts_the_truncation_of_its_file(tmp_path):
    np.save(path := tmp_path / "ids.npy", np.asfortranarray(IDS.reshape(30, 100)))
    shard = open_shard(path)
    path.write_bytes(b"")
    assert shard[:].tolist() == IDS.tolist()


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int32", "int64"])
def test_the_width_of_bare_ids_is_told_from_the_content(write, dtype):
    assert open_shard(write("ids.bin", IDS.astype(dtype)))[:].tolist() == IDS.tolist()


def test_an_ambiguous_width_is_refused_until_it_is_named(write, ids_of):
    path = write("dna.bin", (IDS % 4).astype(np.uint16))
    with pytest.raises(UserError, match=r"data\.dtype"):
        open_shard(path, vocab_size=4)
    assert (
        ids_of(Files(str(path), vocab_size=4, dtype="uint16").open_whole().validation) == (IDS % 4).tolist()
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (IDS.astype("u2").tobytes()[:-1], "not a multiple of 2"),
        (IDS.astype("u4").tobytes()[:-2], "the last is cut"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 12\n", "git lfs pull"),
        (b"\x1f\x8b\x08\x00" + bytes(60), "compressed"),
        (b"PK\x03\x04" + bytes(60), "torch.save"),
        (b"Once upon a time\n" * 40, "holds text"),
        (struct.pack("<3i", 20240522, 1, 0).ljust(1024, b"\0"), "evaluation file"),
        (struct.pack("<3i", 20240520, 2, 0).ljust(1024, b"\0"), "version 2"),
        (b"\x93NUMPY\x01\x00\x10\x00{'descr': 'oops", "header"),
        (np.array([5, 60_000] * 20, "u2").tobytes(), "id 60000, beyond the vocabulary of 50,257"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_whole_shard_is_refused_with_its_cause(write, content, cause):
    with pytest.raises(UserError, match=f"bad.bin.*{cause}"):
        open_shard(write("bad.bin", content), vocab_size=50257)


@pytest.mark.parametrize(
    ("array", "cause"),
    [(np.ones(9), "float64"), (np.array([3, -100]), "negative id -100"), (np.array([{}]), "object")],
)
def test_numpy_files_without_ids_are_refused(tmp_path, array, cause):
    np.save(tmp_path / "bad.npy", array)
    with pytest.raises(UserError, match=cause):
        open_shard(tmp_path / "bad.npy")


def test_a_bad_id_that_the_sample_misses_is_caught_in_its_batch(tmp_path):
    path = tmp_path / "large.bin"
    with path.open("wb") as file:
        file.write(IDS.astype("u2").tobytes())
        file.seek(2 * 10_000)
        file.write(struct.pack("<H", 60_000))
        file.truncate(2**28)
    source = Files(str(path), vocab_size=50257, allow_overlap=True).open().sources["general"]
    with pytest.raises(UserError, match=r"large\.bin holds the id 60000"):
        source.ordered(np.array([10]), 1000)


def test_datatrove_loss_masks_are_obeyed(write, ids_of):
    write("a.ds.index", np.array([3000], "u8"))
    write("a.ds.loss", (np.arange(3000) % 3 == 0).astype("u1"))
    corpus = Files(str(write("a.ds", IDS.astype("u2"))), vocab_size=50257).open_whole()
    assert ids_of(corpus.validation) == IDS[::3].tolist()


def test_many_shards_need_few_file_descriptors(write, tmp_path, ids_of):
    resource = pytest.importorskip("resource")
    for number in range(300):
        write(f"{number:04}.bin", IDS[10 * number : 10 * number + 10].astype("u2"))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        corpus = Files(str(tmp_path), vocab_size=50257, dtype="uint16").open_whole()
        assert ids_of(corpus.validation) == IDS.tolist()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
