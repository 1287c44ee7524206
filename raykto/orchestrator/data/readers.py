"""Rows from files, each with its line. A row that cannot be parsed comes as a BrokenRow."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from raykto.orchestrator.data import parts
from raykto.orchestrator.data.parts import Part, counted_parts, line_parts
from raykto.workers.errors import BrokenRow, UsageError
from raykto.workers.prepare.layouts import plain_name
from raykto.workers.prepare.messages import decode_cell
from raykto.workers.storage import Location

Rows = Iterator[tuple[int, Any]]
FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
ROW_LIMIT = 16 << 20  # characters
NESTING_LIMIT = 100
TOO_LONG = f"it is longer than the limit of {ROW_LIMIT:,} characters"
TOO_DEEP = f"it is nested deeper than the limit of {NESTING_LIMIT} levels"
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


def format_of(name: str) -> str | None:
    return next((suffix for suffix in FORMATS if name.lower().removesuffix(".gz").endswith(suffix)), None)


def _is_zipped(file: Location) -> bool:
    return file.name.lower().endswith(".gz")


def _is_utf8(encoding: str) -> bool:
    return encoding.lower().replace("-", "") == "utf8"


def _bytes(file: Location, part: Part | None = None) -> Any:
    if part is None:
        return file.filesystem.open_input_stream(file.path, compression="gzip" if _is_zipped(file) else None)
    with file.filesystem.open_input_file(file.path) as whole:
        return io.BytesIO(whole.read_at(part.end - part.start, part.start))


@contextmanager
def _text(file: Location, encoding: str, part: Part | None = None) -> Iterator[TextIO]:
    try:
        codec = "utf-8-sig" if _is_utf8(encoding) else encoding
        with io.TextIOWrapper(io.BufferedReader(_bytes(file, part), 1 << 20), encoding=codec) as stream:
            yield stream
    except UnicodeError:
        raise UsageError(
            f"{file} is not {encoding} text. Name its encoding, such as --encoding cp1252 or utf-16."
        ) from None
    except LookupError:
        raise UsageError(f"--encoding {encoding} is not an encoding that Python knows.") from None


def _lines(stream: TextIO, file: Location, first_line: int = 1) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(ROW_LIMIT + 1), ""), first_line):
        if len(line) > ROW_LIMIT:
            raise UsageError(f"{file}, line {number}: {TOO_LONG}.")
        yield line


def _json_lines(stream: TextIO, file: Location, first_line: int = 1) -> Rows:
    for number, line in enumerate(_lines(stream, file, first_line), first_line):
        if line.isspace():
            continue
        try:
            yield number, json.loads(line.removeprefix("\ufeff"))
        except RecursionError:
            yield number, BrokenRow(TOO_DEEP, line)
        except ValueError as error:
            yield number, BrokenRow(f"it is not valid JSON ({getattr(error, 'msg', error)})", line)


def _json_items(stream: TextIO, file: Location, in_array: bool, by_line: bool) -> Rows:
    """The items of an array, or objects that follow each other, without holding the file in memory.

    ijson read 40,000 rows in 0.24 s against 0.29 s here, but names no line, and refuses NaN and integers over 64 bits.
    """
    decoder, buffer, line, count = json.JSONDecoder(), stream.read(1 << 20), 1, 0
    at, counted = buffer.index("[") + 1 if in_array else 0, 0
    while True:
        at = _BETWEEN_ITEMS.match(buffer, at).end()  # type: ignore[union-attr]
        line, counted = line + buffer.count("\n", counted, at), at
        if in_array and buffer.startswith("]", at):
            if (buffer[at + 1 :] + stream.read(1 << 20)).strip():
                raise UsageError(f"{file}, line {line}: there is more after the end of the array.")
            return
        try:
            item, at = decoder.raw_decode(buffer, at)
        except RecursionError:
            raise UsageError(f"{file}, line {line}: {TOO_DEEP}.") from None
        except json.JSONDecodeError as error:
            if len(buffer) - at <= ROW_LIMIT and (more := stream.read(max(1 << 20, len(buffer) - at))):
                buffer, at, counted = buffer[at:] + more, 0, 0
                continue
            if at == len(buffer) and not in_array:
                return
            ran_out = len(buffer) - at > ROW_LIMIT and (error.pos >= len(buffer) - 16 or "Unterminated" in error.msg)
            problem = TOO_LONG if ran_out else f"it is not valid JSON ({error.msg})"
            raise UsageError(f"{file}, line {line + buffer.count(chr(10), at, error.pos)}: {problem}.") from None
        count += 1
        yield line if by_line else count, item


def _header(lines: list[str], delimiters: str, known: set[str]) -> tuple[int, str]:
    """The line and delimiter that give the most known column names, or else the most columns."""

    def score(candidate: tuple[int, str]) -> tuple[int, int]:
        cells = next(csv.reader([lines[candidate[0]]], delimiter=candidate[1], skipinitialspace=True), [])
        matches = sum(plain_name(cell) in known for cell in cells)
        return matches, min(2, sum(bool(cell.strip()) for cell in cells))

    return max(((at, delimiter) for at in range(len(lines)) for delimiter in delimiters), key=score)


def _table(stream: TextIO, file: Location, delimiters: str, known: set[str]) -> Rows:
    csv.field_size_limit(ROW_LIMIT)
    lines = _lines(stream, file)
    if not (first := list(islice(lines, 20))):
        return
    skipped, delimiter = _header(first, delimiters, known)
    names = [
        name.strip() for name in next(csv.reader([first[skipped]], delimiter=delimiter, skipinitialspace=True), [])
    ]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UsageError(f"{file}, line {skipped + 1}: two columns are named `{repeated[0]}`.")
    # A space after a delimiter belongs to the text, unless the header is written that way too.
    spaced = first[skipped].count(delimiter) == first[skipped].count(f"{delimiter} ") > 0
    rest, line = chain(first[skipped + 1 :], lines), skipped + 2
    reader = csv.reader(rest, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    needed = max((at + 1 for at, name in enumerate(names) if name), default=0)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, _cells_as_row(names, cells, needed)
            line = skipped + 2 + reader.line_num
    except csv.Error as error:  # with quotes out of step, no later row can be trusted
        raise UsageError(
            f"{file}, line {line}: {TOO_LONG if 'limit' in str(error) else f'bad quoting ({error})'}."
        ) from None


def _cells_as_row(names: list[str], cells: list[str], needed: int) -> Any:
    if len(cells) < needed or any(cell.strip() for cell in cells[len(names) :]):
        return BrokenRow(f"it has {len(cells)} cells, and the header has {len(names)}", cells)
    try:
        return {name: decode_cell(cell) for name, cell in zip(names, cells, strict=False) if name}
    except BrokenRow as error:
        return BrokenRow(error.reason, cells)


def without_nulls(value: Any) -> Any:
    """Arrow gives each nested object every key that any row has, as a null."""
    if isinstance(value, list):
        return [without_nulls(each) for each in value]
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return value


def arrow_rows(rows: Iterator[dict[str, Any]], part: Part | None) -> Rows:
    plain = ({name: without_nulls(value) for name, value in row.items()} for row in rows)
    return enumerate(plain, part.first_line if part else 1)


def _parquet(file: Location, part: Part | None) -> Rows:
    stream = pa.BufferReader(_bytes(file).read()) if _is_zipped(file) else file.filesystem.open_input_file(file.path)
    with stream:
        groups = range(part.start, part.end) if part else None
        batches = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False).iter_batches(256, row_groups=groups)
        yield from arrow_rows((row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy")), part)


def _opening(file: Location, encoding: str) -> str:
    with _text(file, encoding) as stream:
        opening = stream.read(1 << 16).lstrip()
    if opening[:40].count("\0") > 10:
        raise UsageError(f"{file} is not {encoding} text. Name its encoding, such as --encoding utf-16-le.")
    return opening


def _has_a_row_per_line(opening: str) -> bool:
    return not opening.startswith("[") and opening.partition("\n")[0].strip() != "{"


def file_parts(file: Location, encoding: str) -> list[Part]:
    """Empty for a file that must be read from its start: a CSV cell or a JSON item may hold line ends."""
    suffix = format_of(file.name)
    if _is_zipped(file) or suffix in (".csv", ".tsv") or file.info().size <= parts.PART_BYTES:
        return []
    if suffix == ".parquet":
        metadata = pq.read_metadata(file.path, filesystem=file.filesystem)
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        return list(counted_parts([each.total_byte_size for each in groups], [each.num_rows for each in groups]))
    if not (_is_utf8(encoding) and _has_a_row_per_line(_opening(file, encoding))):
        return []
    found = list(line_parts(file))
    # A part is held in memory. A line that long is refused sooner by reading from the start.
    return found if all(part.end - part.start < parts.PART_BYTES + 4 * ROW_LIMIT for part in found) else []


def read_file(file: Location, encoding: str, known: set[str], part: Part | None = None) -> tuple[str, Rows]:
    """Whether rows are numbered by "line" or by "row", and the rows."""
    suffix = format_of(file.name)
    if suffix == ".parquet":
        return "row", _parquet(file, part)
    opening = "" if part else _opening(file, encoding)
    one_line_array = opening.startswith("[") and suffix not in (".csv", ".tsv") and "\n" not in opening.rstrip()

    def rows() -> Rows:
        with _text(file, encoding, part) as stream:
            if suffix in (".csv", ".tsv"):
                yield from _table(stream, file, ",;\t|" if suffix == ".csv" else "\t", known)
            elif _has_a_row_per_line(opening):
                yield from _json_lines(stream, file, part.first_line if part else 1)
            else:
                yield from _json_items(stream, file, opening.startswith("["), not one_line_array)

    return "row" if one_line_array else "line", rows()
