"""Finds a tokenizer by its name: `bytes`, a file, a folder or a Hub id.

transformers reads other people's files, once. What it finds is cached in the two files that a checkpoint holds,
and those are read without it.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers

from mdlm import __version__
from mdlm.core.hub_client import explained, is_repo_id
from mdlm.data.cache import MOVE_CACHE, cache_path, content_digest, digest, writing_to
from mdlm.data.tokenizer import BYTES, ByteTokenizer, Tokenizer
from mdlm.errors import UserError

_WHOLE, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
VOCABULARY_FILES = (_WHOLE, "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    _CONFIG,
    _TEMPLATE,
    "merges.txt",
    "config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
)
_FAMILIES = {"vocab.json": "gpt2", "vocab.txt": "bert"}  # for a vocabulary whose files name no class
# Tried in this order where the files do not say which token ends a document.
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_CHOICES = "Name bytes, a Hub id such as openai-community/gpt2, a tokenizer's folder, or its vocabulary file."


def load_tokenizer(name: str | Path, trained_with: Tokenizer | None = None) -> Tokenizer:
    """`trained_with` is the tokenizer of the weights that a run starts from, which decides on the start token."""
    if name == BYTES:
        return ByteTokenizer()
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for unknown users)
    files = _files_of(path if path.exists() else _download(str(name)))
    if not any(Path(file).match(pattern) for file in files for pattern in VOCABULARY_FILES):
        raise UserError(f"The tokenizer {name} has no tokenizer.json, nor another vocabulary. {_CHOICES}")
    if _WHOLE in files and "mdlm_name" in _json(files.get(_CONFIG)):
        tokenizer = _read_stored(files)
    else:
        contents = [(key, content_digest(files[key])) for key in sorted(files)]
        folder = cache_path("tokenizers", digest(__version__, contents))
        with writing_to(folder, MOVE_CACHE):
            if not (folder / "complete").exists():
                _read_with_transformers(str(name), files).save(folder)
                (folder / "complete").touch()
        tokenizer = _read_stored(_files_of(folder))
        tokenizer.name = str(name)
    if trained_with:
        tokenizer.start_ids = trained_with.start_ids
    return tokenizer


def _files_of(path: Path) -> dict[str, Path]:
    """Return the tokenizer's files, by the names under which transformers looks for them."""
    # A run keeps its tokenizer with its model, and prepared shards keep theirs in a folder of its own.
    places = [path, path / "model", path / "tokenizer"] if path.is_dir() else [path.parent]
    folder = next((place for place in places if (place / _WHOLE).exists()), places[0])
    found = (file for pattern in TOKENIZER_FILES for file in folder.glob(pattern) if file.is_file())
    files = {file.relative_to(folder).as_posix(): file for file in found}
    if path.name.endswith("vocab.json"):  # Megatron's have a prefix
        merges = path.with_name(path.name.replace("vocab.json", "merges.txt"))
        return {"vocab.json": path} | ({"merges.txt": merges} if merges.exists() else {})
    if path.is_file() and path.suffix in (".txt", ".model", ".tiktoken"):
        return {"vocab.txt" if path.name.endswith("vocab.txt") else "tokenizer.model": path}
    if path.is_file() and path.name != _CONFIG:
        files[_WHOLE] = path
    if _WHOLE in files:  # it overrules the other vocabularies, and needs no model's config
        files = {
            key: file for key, file in files.items() if key.startswith(("tokenizer", "chat", "spec", "add"))
        }
    return files


def _download(repo_id: str) -> Path:
    if not is_repo_id(repo_id, needs_owner=False) or repo_id.endswith((".json", ".model")):
        raise UserError(f"The tokenizer {repo_id} does not exist. {_CHOICES}")
    from huggingface_hub import snapshot_download, utils

    class Silent(utils.tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    with explained(f"The tokenizer {repo_id} is not a local path, and", _CHOICES):
        return Path(snapshot_download(repo_id, allow_patterns=list(TOKENIZER_FILES), tqdm_class=Silent))


def _read_with_transformers(name: str, files: dict[str, Path]) -> Tokenizer:
    import transformers

    transformers.logging.set_verbosity_error()
    names_class = _json(files.get(_CONFIG)).get("tokenizer_class") or "config.json" in files
    family = next((family for file, family in _FAMILIES.items() if file in files), None)
    with tempfile.TemporaryDirectory() as folder, _reading(name):
        for key, file in files.items():
            copy = Path(folder, key)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(
                file.read_bytes() if copy.suffix in (".model", ".tiktoken") else _text(file).encode()
            )
        # AutoTokenizer would rebuild a tokenizer.json by its class's rules. For SmolLM2 that loses the rule for
        # digits, with which the model was trained.
        if _WHOLE in files or not (names_class or family):
            theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        else:
            kind = None if names_class else family
            theirs = transformers.AutoTokenizer.from_pretrained(
                folder, tokenizer_type=kind, trust_remote_code=False
            )
        if not theirs.is_fast:
            raise ValueError(f"{type(theirs).__name__} is a Python class, which a checkpoint cannot hold")
        backend = theirs.backend_tokenizer
        model = json.loads(backend.to_str())["model"]
        if _WHOLE not in files and model["type"] == "BPE" and not model["merges"]:
            raise ValueError("merges.txt is missing or empty")
    named = {key: token for key, token in theirs.special_tokens_map.items() if isinstance(token, str)}
    if "eos_token" not in named and (end := _usual_end(backend)):
        named["eos_token"] = end
    backend.no_padding()
    backend.no_truncation()
    probe = backend.encode("a")
    start_ids = probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []
    if (
        isinstance(backend.post_processor, tokenizers.processors.TemplateProcessing)
        and None not in probe.sequence_ids
    ):
        backend.post_processor = None  # transformers' stand-in for none, which would change the fingerprint
    return Tokenizer(name, backend, named, theirs.chat_template, start_ids)


def _read_stored(files: dict[str, Path]) -> Tokenizer:
    config = _json(files[_CONFIG])
    with _reading(files[_WHOLE]):
        backend = tokenizers.Tokenizer.from_str(_text(files[_WHOLE]))
        template = _text(files[_TEMPLATE]) if _TEMPLATE in files else config.get("chat_template")
        if isinstance(template, list):
            template = {option["name"]: option["template"] for option in template}
    named = {key: token for key, token in config.items() if key.endswith("_token") and isinstance(token, str)}
    tokenizer = Tokenizer(config["mdlm_name"], backend, named, template, config.get("mdlm_start_ids", ()))
    if tokenizer.name == BYTES and not template and tokenizer.same_ids(ByteTokenizer()):
        return ByteTokenizer()
    return tokenizer


@contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the libraries raise nothing more specific
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise UserError(f"{what} cannot be read as a tokenizer: {cause}. {_CHOICES}") from None


def _usual_end(backend: tokenizers.Tokenizer) -> str | None:
    """One that is marked as special comes first: RoBERTa has both <|endoftext|> and </s>, and uses </s>."""
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    ends = [end for end in _USUAL_ENDS if backend.token_to_id(end) is not None]
    return min(ends, key=lambda end: end not in special, default=None)


def _text(file: Path) -> str:
    """Return the file as an editor may have saved it: with a byte-order mark, and with any line ends."""
    with file.open("rb") as opened:
        text = file.read_text(json.detect_encoding(opened.read(4)))
    if file.name.endswith("merges.txt"):
        return "".join(f"{line.strip()}\n" for line in text.split("\n") if line.strip())
    return text


def _json(file: Path | None) -> dict[str, Any]:
    with _reading(file):
        return dict(json.loads(file.read_bytes())) if file else {}
