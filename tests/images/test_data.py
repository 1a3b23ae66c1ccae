import dataclasses
import gzip
import re
import struct

import numpy as np
import pytest

from mdlm.core.pixels import ImageFormat
from mdlm.data import Constant, Images, SequenceStream
from mdlm.errors import UserError
from tests.data.test_hub import ADDRESS, hub  # noqa: F401
from tests.images.toys import idx, parquet, png, stripes, write_idx

IMAGES, LABELS = stripes()
FORMAT = ImageFormat(3, 4, bins=32, classes=3)


def pairs(source):
    return sorted(zip(map(bytes, source.images), source.labels.tolist(), strict=True))


def expected(images=IMAGES, labels=LABELS):
    return sorted(zip(map(bytes, images), labels.tolist(), strict=True))


def test_the_real_files_give_the_published_counts(shared_data):
    data = Images(str(shared_data / "mnist"))
    format = data.open().vocabulary.image
    assert format == ImageFormat(28, 28, 32, 10)
    rows = data.open_whole(format).validation.ordered(np.arange(10_000), 785)
    assert (rows.tokens[:8, 0] - 33).tolist() == [7, 2, 1, 0, 4, 1, 4, 9]
    assert rows.tokens[0, 203:211].tolist() == [10, 23, 19, 18, 7, 4, 0, 0]
    assert (rows.loss_mask.sum(), rows.tokens[rows.loss_mask].sum()) == (7_840_000, 32_338_863)


@pytest.mark.parametrize(("bins", "centres"), [(2, [64, 192]), (32, range(4, 256, 8)), (256, range(256))])
def test_a_pixel_comes_back_at_the_centre_of_its_bin(bins, centres):
    format = ImageFormat(16, 16, bins, 1)
    tokens = format.encode(np.arange(256, dtype=np.uint8).reshape(1, 16, 16), np.zeros(1, np.uint8))
    assert tokens[0, 0] == bins + 1
    assert format.decode(tokens).ravel().tolist() == np.repeat(centres, 256 // bins).tolist()


@pytest.mark.parametrize(
    "name", ["train-{}-idx{}-ubyte", "t10k-{}-idx{}-ubyte.gz", "train-{}.idx{}-ubyte", "emnist-digits-{}.idx"]
)
def test_one_pair_is_split_however_it_is_named(tmp_path, name):
    files = write_idx(tmp_path, IMAGES, LABELS, name)
    (tmp_path / "README.md").touch()
    corpora = [Images(str(path)).open() for path in (tmp_path, *files, tmp_path / "*images*")]
    assert len({corpus.fingerprint for corpus in corpora}) == 1
    (kept,), held_out = corpora[0].sources.values(), corpora[0].validation
    assert (corpora[0].vocabulary.image, len(held_out.images)) == (FORMAT, 6)
    assert sorted(pairs(kept) + pairs(held_out)) == expected()


def test_a_file_sorted_by_class_has_every_class_held_out(tmp_path):
    images, labels = stripes(300)
    write_idx(tmp_path, images[labels.argsort()], np.sort(labels))
    assert set(Images(str(tmp_path)).open().validation.labels) == {0, 1, 2}


def test_the_test_pair_validates_and_an_unpacked_copy_counts_once(tmp_path):
    for suffix in ("", ".gz"):
        write_idx(tmp_path / "raw", IMAGES, LABELS, "train-{}-idx{}-ubyte" + suffix)
        write_idx(tmp_path / "raw", *stripes(9), "t10k-{}-idx{}-ubyte" + suffix)
    data = Images(str(tmp_path / "raw"))
    corpus = data.open()
    assert pairs(corpus.sources["images"]) == expected()
    assert pairs(corpus.validation) == pairs(data.open_whole(FORMAT).validation) == expected(*stripes(9))
    write_idx(tmp_path / "other", *stripes(12))
    given = dataclasses.replace(data, val_path=str(tmp_path / "other")).open()
    assert pairs(given.validation) == expected(*stripes(12))
    write_idx(tmp_path / "copy", *stripes(12))
    with pytest.raises(UserError, match="holds the training images"):
        Images(str(tmp_path / "other"), val_path=str(tmp_path / "copy")).open()
    with pytest.raises(UserError, match="more than one set of images"):
        Images(str(tmp_path)).open()


def test_parquet_on_the_hub_reads_as_the_same_idx_files_do(hub, tmp_path):  # noqa: F811
    grey_as_rgb = IMAGES[30:, :, :, None].repeat(3, axis=3)
    hub.files = {
        "mnist/train-00000-of-00002.parquet": parquet(IMAGES[:30], LABELS[:30], classes=3),
        "mnist/train-00001-of-00002.parquet": parquet(grey_as_rgb, LABELS[30:], classes=3),
        "mnist/test-00000-of-00001.parquet": parquet(*stripes(9), classes=3),
        "README.md": b"card",
    }
    assert "Not downloaded" in Images(ADDRESS).open(download=False).describe()
    assert not hub.sent
    corpus = Images(ADDRESS).open()
    write_idx(tmp_path / "idx", IMAGES, LABELS)
    write_idx(tmp_path / "idx", *stripes(9), "t10k-{}-idx{}-ubyte")
    assert corpus.fingerprint == Images(str(tmp_path / "idx")).open().fingerprint
    assert pairs(corpus.validation) == expected(*stripes(9))
    hub.down = True
    assert Images(ADDRESS).open().fingerprint == corpus.fingerprint
    assert len(hub.sent) == 3


def test_classes_are_declared_set_or_counted(tmp_path):
    def classes(labels, declared=None, **keys):
        (tmp_path / "a.parquet").write_bytes(parquet(IMAGES, labels, declared))
        return Images(str(tmp_path), **keys).open().vocabulary.image.classes

    assert [classes(LABELS, 7), classes(LABELS * 4, classes=9), classes(LABELS + 1)] == [7, 9, 4]
    assert classes(with_label(3)) == 4


def with_label(label):
    return np.where(np.arange(60) == 41, label, LABELS)


@pytest.mark.parametrize(
    ("which", "content", "message"),
    [
        (0, idx(IMAGES)[:-1], " is truncated or damaged: it does not have the 720 bytes"),
        (0, idx(IMAGES)[:9], " is truncated or damaged: it ends inside its header"),
        (0, b"", " is truncated"),
        (0, gzip.compress(idx(IMAGES))[:-20], " is truncated or damaged"),
        (0, idx(IMAGES) + b"\0", " is truncated or damaged: it does not have the 720 bytes"),
        (0, idx(LABELS), " is not an IDX file of images"),
        (0, b"<html>Not found</html>", " is not an IDX file of images"),
        (0, idx(IMAGES[:0]), " is empty"),
        (0, struct.pack(">4I", 2051, 1, 200, 200), ": images of 200 × 200 exceed 16,384 pixels"),
        (0, struct.pack(">4I", 2051, 2**31, 28, 28), " is past the limit of 4 GiB"),
        (0, idx(IMAGES[:59]), " holds 59 images, and .*labels-idx1-ubyte 60 labels"),
        (1, idx(LABELS)[:-1], " is truncated"),
        (1, idx(with_label(200)), ": image 42 has the label 200, out of the range 0 to 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_idx_file_is_refused_by_name(tmp_path, which, content, message):
    file = write_idx(tmp_path, IMAGES, LABELS)[which]
    file.write_bytes(content)
    with pytest.raises(UserError, match=re.escape(str(file)) + message):
        Images(str(tmp_path)).open()


def test_a_bad_parquet_file_is_refused_by_name(tmp_path):
    colour = np.arange(36, dtype=np.uint8).reshape(3, 4, 3)
    files = {
        " is truncated or not Parquet": parquet(IMAGES, LABELS)[:-9],
        " needs the columns image and label, and has image, digit": parquet(IMAGES, LABELS, column="digit"),
        ": image 42 has the label -1": parquet(IMAGES, with_label(-1)),
        ": image 3 has the label 2, out of the range 0 to 1": parquet(IMAGES, LABELS, classes=2),
        ", row 2: the label is None": parquet(IMAGES[:2], [0, None]),
        ", row 2: the image is 4 × 3, and the first is 3 × 4": parquet([IMAGES[0], IMAGES[0].T], [0, 1]),
        ", row 1: the image is RGB, not 8-bit greyscale": parquet([colour], [0]),
        ", row 1: the image is I;16, not 8-bit greyscale": parquet([IMAGES[0].astype("u2")], [0]),
        ", row 1: the image is partly transparent": parquet([np.dstack([0 * IMAGES[0], IMAGES[0]])], [0]),
        ", row 1: the image cannot be decoded": parquet([png(IMAGES[0])[:45]], [0]),
        " is empty": parquet([], []),
    }
    for message, content in files.items():
        (tmp_path / "a.parquet").write_bytes(content)
        with pytest.raises(UserError, match=r"a\.parquet" + message):
            Images(str(tmp_path)).open()


def test_files_that_do_not_belong_together_are_refused(tmp_path):
    def refused(message):
        with pytest.raises(UserError, match=message):
            Images(str(tmp_path)).open()

    refused("holds no images")
    write_idx(tmp_path, IMAGES, LABELS)
    write_idx(tmp_path, IMAGES, LABELS + 1, "test-{}-idx{}-ubyte")
    refused("test-labels-idx1-ubyte: image 3 has the label 3")
    _, labels = write_idx(tmp_path, IMAGES[:, :2], LABELS, "test-{}-idx{}-ubyte")
    refused("test-images-idx3-ubyte holds images of 2 × 4")
    labels.unlink()
    refused("test-images-idx3-ubyte has no test-labels file beside it")


def test_training_drops_a_tenth_of_the_labels_anew_each_epoch_and_validation_none(tmp_path):
    write_idx(tmp_path, IMAGES, LABELS)
    corpus = Images(str(tmp_path), bins=256).open()
    stream = SequenceStream(corpus, Constant(), seed=0, steps=60, epochs=None, batch_size=54, seq_len=13)
    tokens = np.concatenate([stream.rows(step, range(54)).tokens for step in range(1, 61)])
    dropped = tokens[:, 0] == corpus.vocabulary.mask_id
    assert dropped.mean() == pytest.approx(0.1, abs=0.02)
    assert len(np.unique(tokens[dropped], axis=0)) > 50
    bright_line = tokens[:, 1:].reshape(-1, 3, 4).sum(axis=2).argmax(axis=1)
    assert (tokens[~dropped, 0] - 257 == bright_line[~dropped]).all()
    assert (stream.rows(2, range(20, 54)).tokens == tokens[74:108]).all()
    always = Images(str(tmp_path), label_dropout=1).open().validation
    assert (always.ordered(np.arange(6), 13).tokens[:, 0] == 33 + always.labels).all()
