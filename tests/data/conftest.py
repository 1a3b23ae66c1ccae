import json

import numpy as np
import pytest

from mdlm.data import Constant, SequenceStream, load_tokenizer
from mdlm.errors import UserError


@pytest.fixture(scope="session")
def hub_tokenizer():
    loaded = {}

    def load(name):
        if name not in loaded:
            try:
                loaded[name] = load_tokenizer(name)
            except UserError as error:
                pytest.skip(f"the Hub is not reachable: {error}")
        return loaded[name]

    return load


@pytest.fixture
def write(tmp_path):
    """write(name, content): bytes and text as they are, an array as bare ids, a list as JSON lines."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        if isinstance(content, np.ndarray):
            content = content.tobytes()
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture(scope="session")
def stream_of():
    def stream_of(corpus, curriculum=None, **settings):
        defaults = {"seed": 0, "steps": 10, "epochs": None, "batch_size": 4, "seq_len": 16}
        return SequenceStream(corpus, curriculum or Constant(), **defaults | settings)

    return stream_of


@pytest.fixture(scope="session")
def ids_of():
    """The maskable tokens of a source, in order."""

    def ids_of(source, seq_len=4096):
        rows = source.ordered(np.arange(source.count(seq_len)), seq_len)
        return rows.tokens[rows.loss_mask].tolist()

    return ids_of
