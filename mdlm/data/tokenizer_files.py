"""Finds a tokenizer by its name: `bytes`, a file, a folder or a Hub id."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers

from mdlm.data.tokenizer import BYTES, ByteTokenizer, Tokenizer
from mdlm.errors import UserError
from mdlm.hub_client import explained, is_repo_id

_NAMED_TOKENS = ("eos_token", "bos_token", "unk_token", "sep_token", "cls_token", "pad_token")
# Tried in this order where the files do not say which token ends a document.
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_CHOICES = (
    "Name bytes, a Hub id such as openai-community/gpt2, a tokenizer.json, or the folder that holds one."
)


def load_tokenizer(name: str | Path) -> Tokenizer:
    if name == BYTES:
        return ByteTokenizer()
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for unknown users)
    if not path.exists():
        return _load(str(name), _on_hub(str(name)))
    if path.is_file() and path.suffix == ".model":
        raise UserError(
            f"The tokenizer {name} is a SentencePiece or tiktoken file, which is not read. {_CHOICES}"
        )
    # A run keeps its tokenizer with its model, and prepared shards keep theirs in a folder of its own.
    places = [path, path / "model", path / "tokenizer"] if path.is_dir() else [path.parent]
    folder = next((place for place in places if (place / "tokenizer.json").exists()), places[0])
    files = {file.name: file for file in folder.iterdir()}
    if path.name.endswith("vocab.json"):
        merges = files.get(path.name.replace("vocab.json", "merges.txt"))
        files = {"vocab.json": path} | ({"merges.txt": merges} if merges else {})
    elif path.is_file():
        files["tokenizer.json"] = path
    return _load(str(name), files.get)


def _on_hub(repo_id: str) -> Callable[[str], Path | None]:
    if not is_repo_id(repo_id, needs_owner=False) or repo_id.endswith(".json"):
        raise UserError(f"The tokenizer {repo_id} does not exist. {_CHOICES}")
    import huggingface_hub
    from huggingface_hub import errors

    def fetch(filename: str) -> Path | None:
        with explained(f"The tokenizer {repo_id} is not a local path, and", _CHOICES):
            if not isinstance(huggingface_hub.try_to_load_from_cache(repo_id, filename), str | None):
                return None  # known to be absent, so a machine without a network need not wait to learn it
            try:
                return Path(huggingface_hub.hf_hub_download(repo_id, filename))
            except errors.RemoteEntryNotFoundError:
                return None
            except errors.LocalEntryNotFoundError:
                if filename in ("tokenizer.json", "tokenizer_config.json"):
                    raise
                return None

    return fetch


def _load(name: str, find: Callable[[str], Path | None]) -> Tokenizer:
    backend = _backend(name, find)
    config = _json(find("tokenizer_config.json"))
    if "eos_token" not in config:
        config = _json(find("special_tokens_map.json")) | config
    named = {key: _content(config[key]) for key in _NAMED_TOKENS if config.get(key)}
    if "eos_token" not in named and (end := _usual_end(backend)):
        named["eos_token"] = end
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {option["name"]: option["template"] for option in template}.get("default")
    if file := find("chat_template.jinja"):  # it overrules the config's, as in transformers
        with _reading(file):
            template = file.read_text(encoding="utf-8-sig")
    tokenizer = Tokenizer(config.get("mdlm_name", name), backend, named, template)
    if tokenizer.name == BYTES and not template and tokenizer.same_ids(ByteTokenizer()):
        return ByteTokenizer()
    return tokenizer


def _backend(name: str, find: Callable[[str], Path | None]) -> tokenizers.Tokenizer:
    if whole := find("tokenizer.json"):
        with _reading(whole):
            return tokenizers.Tokenizer.from_str(whole.read_text(encoding="utf-8-sig"))
    if not (vocabulary := find("vocab.json")) or not (merges := find("merges.txt")):
        raise UserError(
            f"The tokenizer {name} has no tokenizer.json, nor vocab.json with merges.txt. {_CHOICES}"
        )
    ids = _json(vocabulary)
    with _reading(merges):
        lines = merges.read_text(encoding="utf-8-sig").splitlines()
        rules = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
        if not (pairs := [(left, right) for left, right in rules]):
            raise ValueError("it is empty")
    with _reading(f"{vocabulary} with {merges.name}"):
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pairs))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


@contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library raises nothing more specific
        raise UserError(f"{what} cannot be read as a tokenizer: {error}. {_CHOICES}") from None


def _usual_end(backend: tokenizers.Tokenizer) -> str | None:
    """One that is marked as special comes first: RoBERTa has both <|endoftext|> and </s>, and uses </s>."""
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    ends = [end for end in _USUAL_ENDS if backend.token_to_id(end) is not None]
    return min(ends, key=lambda end: end not in special, default=None)


def _json(path: Path | None) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} cannot be read: {error}. Mend it, or fetch the tokenizer again.") from None


def _content(token: str | dict[str, str]) -> str:
    return token["content"] if isinstance(token, dict) else token
