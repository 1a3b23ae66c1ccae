"""Finds a tokenizer by its name: `bytes`, a file, a folder or a Hub id.

transformers reads other people's files, once. What it finds is cached in the two files that a checkpoint holds,
and those are read without it.
"""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import tokenizers

from mdlm import __version__
from mdlm.core.hub_client import explained, is_repo_id
from mdlm.data.cache import cache_path, content_digest, digest, writing_to
from mdlm.data.decoding import read_text
from mdlm.data.tokenizer import BYTES, ByteTokenizer, Tokenizer
from mdlm.errors import UserError

_JSON = "tokenizer.json"
_CONFIG = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_TEMPLATES = (_TEMPLATE, "additional_chat_templates/*.jinja")
_SETTINGS = (_CONFIG, *_TEMPLATES, "special_tokens_map.json", "added_tokens.json")
VOCABULARY_FILES = (_JSON, "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
TOKENIZER_FILES = (*VOCABULARY_FILES, *_SETTINGS, "merges.txt", "config.json")
_FAMILIES = {"vocab.json": "gpt2", "vocab.txt": "bert"}  # for a vocabulary whose files name no class
_REMOTE_CLASSES = {"DreamTokenizer": "qwen2"}  # copies of one of transformers' own
# Tried in this order where the files do not say which token ends a document.
_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_CHOICES = "Name bytes, a Hub id such as openai-community/gpt2, a tokenizer's folder, or its vocabulary file."


def load_tokenizer(name: str | Path, trained_with: Tokenizer | None = None) -> Tokenizer:
    """Load a tokenizer. That of the weights that a run starts from, `trained_with`, decides on the start token."""
    if name == BYTES:
        return ByteTokenizer()
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for unknown users)
    files = _files_of(path if path.exists() else _download(str(name)))
    if not any(Path(file).match(pattern) for file in files for pattern in VOCABULARY_FILES):
        raise UserError(f"The tokenizer {name} has no tokenizer.json, nor another vocabulary. {_CHOICES}")
    try:
        config = json.loads(read_text(files[_CONFIG])) if _CONFIG in files else {}
        if _JSON in files and "mdlm_name" in config:
            tokenizer = _read_saved(files)
        else:
            contents = [(key, content_digest(files[key])) for key in sorted(files)]
            folder = cache_path("tokenizers", digest(__version__, contents))
            with writing_to(folder):
                if not (folder / "complete").exists():
                    _read_with_transformers(files, config.get("tokenizer_class")).save(folder)
                    (folder / "complete").touch()
            tokenizer = _read_saved(_files_of(folder))
            tokenizer.name = str(name)
    except UserError:
        raise
    except Exception as error:  # the libraries raise nothing more specific
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise UserError(f"{name} cannot be read as a tokenizer: {cause}. {_CHOICES}") from None
    if trained_with:
        tokenizer.start_ids = trained_with.start_ids
    return tokenizer


def _files_of(path: Path) -> dict[str, Path]:
    """Return the tokenizer's files, by the names under which transformers looks for them."""
    if path.name.endswith("vocab.json"):  # Megatron's have a prefix
        merges = path.with_name(path.name.replace("vocab.json", "merges.txt"))
        return {"vocab.json": path} | ({"merges.txt": merges} if merges.exists() else {})
    if path.is_file() and path.suffix in (".txt", ".model", ".tiktoken"):
        return {"vocab.txt" if path.name.endswith("vocab.txt") else "tokenizer.model": path}
    # A run keeps its tokenizer with its model, and prepared shards keep theirs in a folder of its own.
    places = [path, path / "model", path / "tokenizer"] if path.is_dir() else [path.parent]
    folder = next((place for place in places if (place / _JSON).exists()), places[0])
    main = path if path.is_file() and path.name != _CONFIG else folder / _JSON
    files = {_JSON: main} if main.exists() else {}  # it overrules the other vocabularies
    found = [file for pattern in (_SETTINGS if files else TOKENIZER_FILES) for file in folder.glob(pattern)]
    return files | {file.relative_to(folder).as_posix(): file for file in found if file.is_file()}


def _download(repo_id: str) -> Path:
    if not is_repo_id(repo_id, needs_owner=False) or repo_id.endswith((".json", ".model")):
        raise UserError(f"The tokenizer {repo_id} does not exist. {_CHOICES}")
    from huggingface_hub import snapshot_download, utils

    class Silent(utils.tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    with explained(f"The tokenizer {repo_id} is not a local path, and", _CHOICES):
        return Path(snapshot_download(repo_id, allow_patterns=list(TOKENIZER_FILES), tqdm_class=Silent))


def _read_with_transformers(files: dict[str, Path], class_name: str | None) -> Tokenizer:
    import transformers

    transformers.logging.set_verbosity_error()
    names_class = class_name or "config.json" in files
    family = None if names_class else next((_FAMILIES[file] for file in _FAMILIES if file in files), None)
    family = _REMOTE_CLASSES.get(str(class_name), family)
    with tempfile.TemporaryDirectory() as folder:
        for key, file in files.items():
            copy = Path(folder, key)
            copy.parent.mkdir(exist_ok=True)
            is_text = copy.suffix not in (".model", ".tiktoken")
            copy.write_bytes(read_text(file).encode() if is_text else file.read_bytes())
        # AutoTokenizer would rebuild a tokenizer.json by its class's rules. For SmolLM2 that loses the rule for
        # digits, with which the model was trained.
        if _JSON in files or not (names_class or family):
            theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        else:
            theirs = transformers.AutoTokenizer.from_pretrained(
                folder, tokenizer_type=family, trust_remote_code=False
            )
    if not theirs.is_fast:
        raise ValueError(f"{type(theirs).__name__} is a Python class, which a checkpoint cannot hold")
    backend = theirs.backend_tokenizer
    if _JSON not in files and json.loads(backend.to_str())["model"].get("merges") == []:
        raise ValueError("merges.txt is missing or empty")
    named = {key: token for key, token in theirs.special_tokens_map.items() if isinstance(token, str)}
    if ends := [end for end in _USUAL_ENDS if backend.token_to_id(end) is not None]:
        # One that is marked as special comes first: RoBERTa has both <|endoftext|> and </s>, and uses </s>.
        special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
        named.setdefault("eos_token", min(ends, key=lambda end: end not in special))
    backend.no_padding()
    backend.no_truncation()
    probe = backend.encode("a")
    start_ids = probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []
    adds_nothing = None not in probe.sequence_ids
    if adds_nothing and isinstance(backend.post_processor, tokenizers.processors.TemplateProcessing):
        backend.post_processor = None  # transformers puts one in, which would change the fingerprint
    return Tokenizer("", backend, named, theirs.chat_template, start_ids)


def _read_saved(files: dict[str, Path]) -> Tokenizer:
    """Read what `Tokenizer.save` wrote."""
    config = json.loads(read_text(files[_CONFIG]))
    text = read_text(files[_JSON])
    if size := config.get("mdlm_vocab_size"):  # an export adds a mask token, for transformers
        content = json.loads(text)
        content["added_tokens"] = [token for token in content["added_tokens"] if token["id"] < size]
        text = json.dumps(content)
    backend = tokenizers.Tokenizer.from_str(text)
    template = read_text(files[_TEMPLATE]) if _TEMPLATE in files else config.get("chat_template")
    if isinstance(template, list):
        template = {option["name"]: option["template"] for option in template}
    named = {key: token for key, token in config.items() if key.endswith("_token") and isinstance(token, str)}
    tokenizer = Tokenizer(config["mdlm_name"], backend, named, template, config.get("mdlm_start_ids", ()))
    is_bytes = tokenizer.name == BYTES and not template and tokenizer.same_ids(ByteTokenizer())
    return ByteTokenizer() if is_bytes else tokenizer
