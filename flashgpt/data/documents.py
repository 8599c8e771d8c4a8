"""Reading documents from text files, JSON Lines and Parquet, a little at a time."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

from flashgpt.errors import UserError

CHUNK_CHARACTERS = 2**20
PARQUET_ROWS = 256
NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, and what `surrogateescape` makes of bytes that are not UTF-8

Document = Iterable[bytes]  # its UTF-8, in parts
Advance = Callable[[int], None]  # told how many more bytes of the file have been read


def read_documents(path: Path, file_format: str, column: str, advance: Advance) -> Iterator[Document]:
    if file_format == "text":
        yield (chunk.encode() for chunk in read_text(path, advance))
    elif file_format == "parquet":
        yield from _read_parquet(path, column, advance)
    else:
        yield from _read_json_lines(path, column, advance)


def read_text(path: Path, advance: Advance = lambda _: None, by_line: bool = False) -> Iterator[str]:
    """The file's text, without a byte-order mark and with `\\n` for every kind of line end."""
    line = 1
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        report = _reporter(cast(BinaryIO, file.buffer), advance)
        while chunk := file.readline() if by_line else file.read(CHUNK_CHARACTERS):
            if bad := NOT_TEXT.search(chunk):
                line += chunk.count("\n", 0, bad.start())
                advice = "save it as uncompressed UTF-8, or leave it out of a folder with data.pattern"
                cause = " (it holds a NUL byte)" if bad[0] == "\0" else ""
                raise UserError(f"'{path}', line {line}, is not UTF-8 text{cause}: {advice}")
            line += chunk.count("\n")
            report()
            yield chunk


def _read_json_lines(path: Path, column: str, advance: Advance) -> Iterator[Document]:
    for number, line in enumerate(read_text(path, advance, by_line=True), 1):
        if line.isspace():
            continue
        place = f"'{path}', line {number},"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            advice = "JSON Lines has one object on each line; data.format=text reads a file as plain text"
            raise UserError(f"{place} is not JSON ({getattr(error, 'msg', error)}): {advice}") from error
        if not isinstance(record, dict):
            raise UserError(f'{place} is not one JSON object, such as {{"{column}": "..."}}')
        _check_column(place, column, record)
        yield _as_document(place, column, record[column])


def _read_parquet(path: Path, column: str, advance: Advance) -> Iterator[Document]:
    import pyarrow  # here, so that other formats pay neither its time nor its memory
    import pyarrow.parquet

    with path.open("rb") as file:
        report = _reporter(file, advance)
        try:
            # By default a whole row group is read at once, and a file may have only one.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=CHUNK_CHARACTERS, pre_buffer=False)
            _check_column(f"'{path}'", column, table.schema_arrow.names)
            batches = table.iter_batches(PARQUET_ROWS, columns=[column], use_threads=False)
            values = (value for batch in batches for value in batch[0].to_pylist())
            for number, value in enumerate(values, 1):
                report()
                yield _as_document(f"'{path}', row {number},", column, value)
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"'{path}' cannot be read as Parquet: {error}") from error


def _check_column(place: str, column: str, columns: Iterable[str]) -> None:
    if column not in columns:
        raise UserError(f"{place} has no {column!r}: set data.column to one of {list(columns)[:20]}")


def _as_document(place: str, column: str, value: Any) -> Document:
    if not isinstance(value, str):
        raise UserError(f"{place} has {'null' if value is None else type(value).__name__} for {column!r}, not text")
    try:
        return [value.encode()]
    except UnicodeEncodeError as error:
        raise UserError(f"{place} has half of a surrogate pair in {column!r}, which is not text") from error


def _reporter(file: BinaryIO, advance: Advance) -> Callable[[], None]:
    reported = 0

    def report() -> None:
        nonlocal reported
        if (position := file.tell()) != reported:
            advance(position - reported)
            reported = position

    return report
