"""The real client, against a Hub on the loopback interface."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from huggingface_hub import constants

from mdlm.data import Files, load_tokenizer
from mdlm.data.files import describe_download
from mdlm.data.prepare import prepare
from mdlm.errors import UserError

pytestmark = pytest.mark.slow

ADDRESS = "hf://datasets/me/corpus"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        commit = hashlib.sha1(repr(hub.files).encode()).hexdigest()
        if hub.down:
            return self.reply(b"", 503)
        if "/me/corpus" not in path:
            return self.reply(b"", 404, {"X-Error-Code": "RepoNotFound"})
        if "/revision/" in path and not path.endswith("/main"):
            return self.reply(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(file), "oid": "0"}
                for name, file in hub.files.items()
            ]
            return self.reply(json.dumps(tree).encode())
        if path.startswith("/api/"):
            return self.reply(json.dumps({"id": "me/corpus", "sha": commit}).encode())
        name = re.search(r"/resolve/\w+/(.*)", path)[1]
        content = hub.files[name]
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
        hub.sent += [name] * (self.command == "GET")
        return self.reply(content, 200, headers, cut=name in hub.broken)

    do_HEAD = do_GET

    def reply(self, content, status=200, headers=None, cut=False):
        self.send_response(status)
        for key, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[: len(content) // 2] if cut else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    names = ["dclm/0.bin", "dclm/1.bin", "finemath/0.bin", "dclm_val_0.bin"]
    server.files = {name: np.full(500, 100 + number, "u2").tobytes() for number, name in enumerate(names)}
    server.files |= {"README.md": b"card", "plot.png": b"picture", ".gitattributes": b""}
    server.sent, server.broken, server.down = [], set(), False
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
    monkeypatch.setenv("MDLM_CACHE", str(tmp_path / "cache"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_dataset_is_downloaded_once_and_then_works_offline(hub, ids_of):
    files = Files(ADDRESS, vocab_size=300)
    corpus = files.open()
    assert ids_of(corpus.sources["dclm"]) == [100] * 500 + [101] * 500
    assert ids_of(corpus.validation) == [103] * 500
    assert files.open().fingerprint == corpus.fingerprint
    hub.down = True
    assert files.open().fingerprint == corpus.fingerprint
    assert sorted(hub.sent) == ["README.md", "dclm/0.bin", "dclm/1.bin", "dclm_val_0.bin", "finemath/0.bin"]


@pytest.mark.parametrize("pattern", ["finemath", "fine*/*.bin", "finemath/0.bin"])
def test_a_pattern_limits_what_is_fetched_and_read(hub, ids_of, pattern):
    Files(f"{ADDRESS}/dclm/0.bin", vocab_size=300).open_whole()
    assert ids_of(Files(f"{ADDRESS}@main/{pattern}", vocab_size=300).open_whole().validation) == [102] * 500
    assert hub.sent == ["dclm/0.bin", "finemath/0.bin"]


def test_an_interrupted_download_is_never_used_and_goes_on(hub, ids_of):
    hub.broken = {"dclm_val_0.bin"}
    files = Files(ADDRESS, vocab_size=300)
    with pytest.raises(UserError, match=r"could not be downloaded.*again"):
        files.open()
    hub.down = True
    with pytest.raises(UserError, match="HTTP 503"):
        files.open()
    hub.sent, hub.broken, hub.down = [], set(), False
    assert ids_of(files.open().validation) == [103] * 500
    assert hub.sent == ["dclm_val_0.bin"]


def test_a_stale_or_damaged_copy_is_fetched_again(hub, ids_of, tmp_path):
    files = Files(ADDRESS, vocab_size=300)
    files.open()
    next(tmp_path.glob("hub/**/dclm_val_0.bin")).write_bytes(b"e\0")
    assert ids_of(files.open().validation) == [103] * 500
    hub.files["dclm_val_0.bin"] = np.full(500, 200, "u2").tobytes()
    assert ids_of(files.open().validation) == [200] * 500


def test_prepared_shards_bring_their_tokenizer(hub, write, tmp_path, ids_of):
    out = tmp_path / "out"
    prepare(str(write("a.txt", "some text")), str(out), "bytes")
    hub.files = {path.relative_to(out).as_posix(): path.read_bytes() for path in out.rglob("*.*")}
    corpus = Files(f"{ADDRESS}/*.ds").open_whole()
    assert corpus.tokenizer.decode(ids_of(corpus.validation)) == "some text<|endoftext|>"


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://datasets/me/typo", "me/typo is not on the Hub"),
        (f"{ADDRESS}@v9", "no such revision"),
        (f"{ADDRESS}/*.parquet", "holds no data"),
        ("hf://me/corpus", "Write hf://datasets/OWNER/NAME"),
    ],
)
def test_a_wrong_address_is_refused(hub, address, message):
    with pytest.raises(UserError, match=message):
        Files(address, vocab_size=300).open()


def test_a_dry_run_does_not_take_a_mistyped_folder_for_a_dataset(hub):
    with pytest.raises(UserError, match="dta/books does not exist on disk, and is not on the Hub"):
        Files("dta/books").open(download=False)


def test_a_missing_tokenizer_is_refused(hub):
    with pytest.raises(UserError, match="me/typo is not a local path, and is not on the Hub"):
        load_tokenizer("me/typo")


def test_a_dry_run_fetches_nothing(hub):
    files = Files(ADDRESS, tokenizer="me/typo", vocab_size=300, mask_id=299, weights={"dclm": 1, "sft": 0})
    corpus = files.open(download=False)
    assert (corpus.vocabulary.outputs, list(corpus.sources), hub.sent) == (299, ["dclm", "sft"], [])
    assert "Not downloaded" in corpus.describe()


def test_other_mistakes_do_not_wait_for_the_download(hub, write):
    mistakes = {"tokenizer": "me/typo", "val_path": "nowhere", "stage_dir": f"{write('file', '')}/below"}
    for key, value in mistakes.items():
        with pytest.raises(UserError, match=re.escape(value)):
            Files(ADDRESS, vocab_size=300, **{key: value}).open()
    assert not hub.sent


CARD = b"""---
configs:
- config_name: all
  default: true
  data_files:
  - {split: train, path: data/all/train-*}
  - {split: validation, path: data/all/validation-*}
  - {split: test, path: data/all/test-*}
- config_name: dev-tools
  data_files:
  - {split: train_sft, path: data/dev-tools/train_sft-*}
  - {split: train_gen, path: data/dev-tools/train_gen-*}
  - {split: test_sft, path: data/dev-tools/test_sft-*}
---
"""


@pytest.fixture
def texts(hub, ids_of):
    """Each file of the dataset holds its own name. Gives the training and the validation texts of an address."""
    names = ["all/train", "all/validation", "all/test"]
    names += ["dev-tools/train_sft", "dev-tools/train_gen", "dev-tools/test_sft"]
    hub.files = {f"data/{name}-0.jsonl": json.dumps({"text": name}).encode() for name in names}
    hub.files["README.md"] = CARD

    def texts(address, whole=False, **keys):
        corpus = Files(address, **keys).open_whole() if whole else Files(address, **keys).open()
        return [
            bytes(ids_of(source)[:-1]).decode() for source in (*corpus.sources.values(), corpus.validation)
        ]

    return texts


@pytest.mark.parametrize(
    "address",
    [ADDRESS, "me/corpus", "me/corpus@main", "https://huggingface.co/datasets/me/corpus/tree/main"],
)
def test_a_card_gives_the_default_config_and_its_splits(hub, texts, address):
    assert texts(address) == ["all/train", "all/validation"]
    assert sorted(hub.sent) == ["README.md", "data/all/train-0.jsonl", "data/all/validation-0.jsonl"]


def test_keys_choose_the_config_and_the_splits(hub, texts, write, tmp_path):
    keys = {"config": "dev-tools", "split": "train_sft", "val_split": "test_sft"}
    assert texts(ADDRESS, **keys) == ["dev-tools/train_sft", "dev-tools/test_sft"]
    for name, content in hub.files.items():
        write(f"clone/{name}", content)
    assert texts(str(tmp_path / "clone"), **keys) == texts(ADDRESS, **keys)
    assert texts(ADDRESS, whole=True) == ["all/validation"]
    assert texts(ADDRESS, whole=True, split="test") == ["all/test"]
    assert texts("hf.co/datasets/me/corpus/blob/main/data/all/test-0.jsonl", whole=True) == ["all/test"]
    mistakes = {
        "Did you mean dev-tools": {"config": "devtools"},
        "no split named train.*train_sft, train_gen": {"config": "dev-tools"},
        "no split tset. Did you mean test": {"val_split": "tset"},
    }
    for message, wrong in mistakes.items():
        with pytest.raises(UserError, match=message):
            texts(ADDRESS, **wrong)
    hub.files["README.md"] = CARD.replace(b"default: true", b"")
    with pytest.raises(UserError, match=r"none is the default.*all, dev-tools"):
        texts(ADDRESS)


def test_a_limit_fetches_a_spread_of_files_and_holds_out_the_same_end(hub, ids_of):
    hub.files = {f"{number:02}.bin": np.full(500, 100 + number, "u2").tobytes() for number in range(20)}
    files = Files(ADDRESS, vocab_size=300, max_gb=4e-6, allow_overlap=True)
    assert " in 4 files" in describe_download(files, "data.path", ADDRESS) and not hub.sent
    corpus = files.open()
    assert sorted(hub.sent) == ["04.bin", "09.bin", "14.bin", "19.bin"]
    assert set(ids_of(corpus.validation)) == {119} and "and 13 more" in corpus.describe()
