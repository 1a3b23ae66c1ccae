"""The records of JSON lines, a JSON array or a Parquet file, read a part at a time."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mdlm.data.decoding import Advance, byte_blocks, first_bytes, text_blocks
from mdlm.errors import UserError

LONGEST_RECORD = 2**26  # characters
# Files joined with cat keep their byte-order marks.
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff\x1a\x1e]*")


def json_records(path: Path, advance: Advance | None = None) -> Iterator[tuple[str, Any]]:
    """(place, record) for the values of one array, or for values that follow one another."""
    blocks = text_blocks(path, advance)
    decode = json.JSONDecoder().raw_decode
    text, at, line = "", 0, 1
    started = in_array = closed = False

    def read_on() -> bool:
        """Double what is left to parse, which keeps a long record's cost linear."""
        nonlocal text, at
        parts, wanted = [text[at:]], len(text) - at
        while wanted >= 0 and (block := next(blocks, None)):
            parts.append(block)
            wanted -= len(block)
        if len(parts) > 1:
            text, at = "".join(parts), 0
        return len(parts) > 1

    def broken(cause: str) -> UserError:
        return UserError(f"{path}, line {line}: {cause}. Mend or remove that record.")

    while True:
        gap = _BETWEEN_RECORDS.match(text, at)
        assert gap
        line, at = line + gap[0].count("\n"), gap.end()
        if at == len(text):
            if read_on():
                continue
            break
        if closed:
            raise broken("more follows the JSON array. A file holds one array, or one JSON object a line")
        if (text[at] == "[" and not started) or (text[at] == "]" and in_array):
            started, closed, in_array, at = True, in_array, not in_array, at + 1
            continue
        try:
            record, end = decode(text, at)
        except json.JSONDecodeError as error:
            maybe_cut = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
            if maybe_cut and len(text) - at > LONGEST_RECORD:
                raise broken(f"the record is longer than {LONGEST_RECORD:,} characters") from None
            if maybe_cut and read_on():
                continue
            found = line + text.count("\n", at, error.pos)
            where = "" if found == line else f" in line {found}"
            raise broken(f"the record is not valid JSON ({error.msg.removesuffix(' at')}{where})") from None
        except (RecursionError, ValueError):
            raise broken("the record is nested too deeply, or holds a number that is too long") from None
        yield f"line {line}", record
        started, line, at = True, line + text.count("\n", at, end), end
    if in_array:
        raise UserError(f"{path} is truncated: its JSON array is still open in line {line}. Copy it again.")


def parquet_columns(path: Path) -> list[str]:
    with _parquet(path) as file:
        return file.schema_arrow.names


def parquet_metadata(path: Path) -> dict[bytes, bytes]:
    with _parquet(path) as file:
        return file.schema_arrow.metadata or {}


def parquet_records(
    path: Path, wanted: Callable[[list[str]], list[str]], advance: Advance | None = None
) -> Iterator[tuple[str, Any]]:
    """(place, record), with the columns that `wanted` picks from the file's."""
    with _parquet(path) as file:
        size, rows, done = path.stat().st_size, file.metadata.num_rows, 0
        columns = wanted(file.schema_arrow.names)
        # A group at a time: over a whole file, pyarrow keeps the groups that it has read.
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(256, row_groups=[group], columns=columns):
                for row, record in enumerate(batch.to_pylist(), start=done + 1):
                    yield f"row {row}", record
                if advance:
                    advance(size * (done + len(batch)) // rows - size * done // rows)
                done += len(batch)


@contextmanager
def _parquet(path: Path) -> Iterator[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{path} is a Parquet file, which needs pyarrow. Run: pip install pyarrow") from None
    with ExitStack() as stack:
        source: Any = path
        if not first_bytes(path).startswith(
            b"PAR1"
        ):  # compressed as a whole, and Parquet is read from its end
            source = stack.enter_context(tempfile.TemporaryFile())
            source.writelines(byte_blocks(path))
        try:
            yield stack.enter_context(
                pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
            )
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            cause = str(error).splitlines()[0].rstrip(".")
            raise UserError(
                f"{path} is truncated or not Parquet: {cause}. Copy or download it again."
            ) from None
