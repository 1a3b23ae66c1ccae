"""Small pictures, and the files that hold them."""

import gzip
import io
import json
import struct

import numpy as np
from PIL import Image

from tests import toys

HEIGHT, WIDTH, CLASSES = 3, 4, 3


def stripes(count=60):
    """Class c is bright on line c and dark elsewhere, with noise that stays within a quarter of the shades."""
    labels = np.arange(count) % CLASSES
    images = np.random.default_rng(count).integers(64, size=(count, HEIGHT, WIDTH), dtype=np.uint8)
    images[np.arange(count), labels] += 192
    return images, labels


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()


def write_idx(folder, images, labels, name="train-{}-idx{}-ubyte"):
    folder.mkdir(parents=True, exist_ok=True)
    files = folder / name.format("images", 3), folder / name.format("labels", 1)
    for file, array in zip(files, (images, labels), strict=True):
        file.write_bytes(gzip.compress(idx(array)) if name.endswith(".gz") else idx(array))
    return files


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def parquet(images, labels, classes=None, column="label"):
    """With the schema of the Hub's image datasets."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    cells = [{"bytes": image if isinstance(image, bytes) else png(image), "path": None} for image in images]
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    table = pa.table({"image": pa.array(cells, kind), column: pa.array(labels, pa.int64())})
    if classes:
        label = {"names": list(map(str, range(classes))), "_type": "ClassLabel"}
        features = {"image": {"_type": "Image"}, column: label}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, file := io.BytesIO(), row_group_size=25)
    return file.getvalue()


def keys(data, *more):
    """For `tests.toys`. A later key replaces an earlier one."""
    words = [
        "recipe=mnist_laptop",
        f"data.path={data}",
        "data.bins=4",
        "trainer.seq_len=null",
        *map(str, more),
    ]
    return list({word.partition("=")[0]: word for word in words}.values())


def train(run_dir, data, *more):
    return toys.train(run_dir, *keys(data, *more))
