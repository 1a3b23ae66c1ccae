"""The records of a JSON, CSV, Parquet or Arrow file, one at a time, with each value as it was written.

The loaders of `datasets` infer types instead: a JSON string that looks like a date becomes a timestamp, and a CSV cell
that says NA becomes null.
"""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from mdlm.data.decoding import content_suffix, is_binary, open_bytes, open_text, read_text, text_blocks
from mdlm.errors import UserError

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")
PARQUET_SUFFIXES = (".parquet", ".pq")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, *PARQUET_SUFFIXES, ".arrow", ".feather")
LONGEST_RECORD = 2**26  # characters
_VALUE_START = re.compile(r"[^\s,\ufeff]")  # files joined with cat keep their byte-order marks
_BATCH_ROWS = 256

Records = Iterator[tuple[str, Any]]  # each after its place, such as "a.jsonl, line 3"


def read_records(path: Path, keys: Collection[str] = ()) -> Records:
    """Yield a file's records. Of a columnar file that has any of the lower-case `keys`, only those are read."""
    if content_suffix(path) in JSON_SUFFIXES:
        return _json_records(path)
    if content_suffix(path) in CSV_SUFFIXES:
        return _csv_records(path)
    return _columnar_records(path, keys)


def read_prompts(name: str) -> list[str]:
    """Return the prompts of `prompt_file`: its lines, or the `prompt` of each record."""
    path = Path(name).expanduser()
    layout = 'Give text with a prompt a line, or records such as {"prompt": "..."} in a .jsonl file.'
    if (path.exists() and not path.is_file()) or (is_binary(path) and not holds_records(path)):
        raise UserError(f"prompt_file={name} is a binary file, or not a regular one. {layout}")
    prompts = []
    if holds_records(path):
        for place, record in read_records(path):
            prompt = record.get("prompt") if isinstance(record, dict) else record
            if not isinstance(prompt, str):
                raise UserError(f'{place}: the record has no "prompt" that is text. {layout}')
            prompts.append(prompt)
    else:
        prompts = [line for line in read_text(path).split("\n") if line.strip()]
    if not prompts:
        raise UserError(f"prompt_file={name} holds no prompt. {layout}")
    return prompts


def holds_records(path: Path) -> bool:
    return content_suffix(path) in RECORD_SUFFIXES


def _json_records(path: Path) -> Records:
    """Yield the values of one array, or values that follow one another."""
    decode = json.JSONDecoder().raw_decode
    text = brackets = ""  # what is not parsed yet, and the outer array's brackets so far
    line = 1
    unparsed = 0
    for block in itertools.chain(text_blocks(path), [""]):
        text += block
        if block and len(text) < 2 * unparsed:  # which keeps a long record's cost linear
            continue
        at = 0
        while value := _VALUE_START.search(text, at):
            line += text.count("\n", at, value.start())
            at = value.start()
            if brackets == "[]":
                raise UserError(f"{path}, line {line}: more follows the JSON array. Write an object a line.")
            if brackets + value[0] in ("[", "[]"):
                brackets += value[0]
                at += 1
                continue
            try:
                record, end = decode(text, at)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "nested too deeply, or a huge number").removesuffix(" at")
                is_cut = cause.startswith("Unterminated") or getattr(error, "pos", -16) > len(text) - 16
                if len(text) - at > LONGEST_RECORD:
                    cause = f"longer than {LONGEST_RECORD:,} characters"
                elif is_cut and block:
                    break
                raise UserError(f"{path}, line {line}: not valid JSON ({cause}). Mend that record.") from None
            yield f"{path}, line {line}", record
            line += text.count("\n", at, end)
            at = end
        text = text[at:]
        unparsed = len(text)
    if brackets == "[":
        raise UserError(f"{path} is truncated: its JSON array is still open in line {line}. Copy it again.")


def _csv_records(path: Path) -> Records:
    """Yield rows of text, with None for an empty cell. The header shows the delimiter."""
    csv.field_size_limit(LONGEST_RECORD)
    with open_text(path, newline="") as file:
        skipped = 0
        while (header := file.readline()).isspace() or header.startswith("sep="):  # the second is Excel's
            skipped += 1
        delimiter = max("\x1f,;\t|", key=header.count)  # in a table of one column, a comma is text
        is_spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0
        lines = itertools.chain([header], file)
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        filled = (cells for cells in rows if "".join(cells).strip())
        line = skipped + 1
        try:
            columns = next(filled, [])
            if twice := [name for name in columns if name and columns.count(name) > 1]:
                raise csv.Error(f"two columns are named {twice[0]!r:.40}")
            line = skipped + rows.line_num + 1
            for cells in filled:
                if len(cells) < len(columns) or any(cells[len(columns) :]):
                    raise csv.Error(f"the row has {len(cells)} cells, and the header {len(columns)}")
                yield f"{path}, line {line}", {name: cells[at] or None for at, name in enumerate(columns)}
                line = skipped + rows.line_num + 1
        except csv.Error as error:
            cause = str(error).replace("'\x1f'", "the row's end")
            raise UserError(
                f"{path}, line {line}: {cause}. Name the columns in the first row, put a cell that holds a "
                'delimiter, a line end or a " in quotes, and write that " twice.'
            ) from None


def _columnar_records(path: Path, keys: Collection[str]) -> Records:
    import pyarrow

    numbers = itertools.count(1)
    with open_bytes(path) as file:
        try:
            for batch in _batches(file, content_suffix(path) in PARQUET_SUFFIXES, keys):
                types = {field.name: field.type for field in batch.schema}
                for row in batch.to_pylist():
                    record = {name: _as_written(value, types[name]) for name, value in row.items()}
                    yield f"{path}, row {next(numbers)}", record
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = str(error).splitlines()[0].rstrip(".")
            raise UserError(f"{path} is truncated or not Parquet or Arrow: {cause}. Copy it again.") from None


def _batches(file: Any, is_parquet: bool, keys: Collection[str]) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    def wanted(columns: list[str]) -> list[str]:
        return [column for column in columns if column.strip().lower() in keys] or columns

    if is_parquet:
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        columns = wanted(table.schema_arrow.names)
        for group in range(table.num_row_groups):  # over a whole file, pyarrow keeps what it has read
            yield from table.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)
        return
    if file.peek(6).startswith(b"ARROW1"):
        table = ipc.open_file(file)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        batches = ipc.open_stream(file)
    for batch in batches:
        batch.validate(full=True)
        for start in range(0, len(batch), _BATCH_ROWS):
            yield batch.select(wanted(batch.schema.names)).slice(start, _BATCH_ROWS)


def _as_written(value: Any, kind: Any) -> Any:
    """Decode columns of JSON, and remove the nulls with which Arrow pads a struct's missing keys."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        with suppress(ValueError):  # `datasets` stores a plain string there as it is
            return json.loads(value)
    if isinstance(value, dict):
        return {key: _as_written(item, kind[key].type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):  # a map
        return {key: _as_written(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_as_written(item, kind.value_type) for item in value]
    return value
