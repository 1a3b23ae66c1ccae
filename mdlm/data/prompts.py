"""Reads `prompt_file`: a prompt a line, or JSON records."""

from pathlib import Path

from mdlm.data.decoding import first_bytes, is_binary, text_blocks
from mdlm.data.records import json_records
from mdlm.errors import UserError

_JSON = {".json", ".jsonl", ".ndjson"}
_TABLES = {".csv", ".tsv", ".xlsx", ".parquet"}
_LAYOUT = 'Give text with a prompt a line, or a .jsonl file of {"prompt": "..."} records.'


def read_prompts(name: str) -> list[str]:
    path = Path(name).expanduser()
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}  # the last may be a compression's
    if path.exists() and not path.is_file():
        raise UserError(f"prompt_file={name} is not a regular file. {_LAYOUT}")
    if suffixes & _JSON:
        prompts = [_prompt_of(record, f"{path}, {place}") for place, record in json_records(path)]
    elif suffixes & _TABLES or _is_binary(first_bytes(path)):
        raise UserError(f"prompt_file={name} is a table or a binary file. {_LAYOUT}")
    else:
        # Files joined with cat keep their byte-order marks, and DOS ends a file with Ctrl-Z.
        lines = (line.lstrip("\ufeff") for line in "".join(text_blocks(path)).rstrip("\x1a").split("\n"))
        prompts = [line for line in lines if line.strip()]
    if not prompts:
        raise UserError(f"prompt_file={name} holds no prompt. {_LAYOUT}")
    return prompts


def _prompt_of(record: object, place: str) -> str:
    prompt = record.get("prompt") if isinstance(record, dict) else record
    if not isinstance(prompt, str):
        raise UserError(f'{place}: the record has no "prompt" that is text. {_LAYOUT}')
    return prompt


def _is_binary(head: bytes) -> bool:
    """UTF-16 without a byte-order mark is text, although it holds zero bytes."""
    return is_binary(head) and not (b"\0" in head[:2] and b"\0\0" not in head)
