"""Cuts a file into parts that can be read side by side."""

from collections.abc import Iterator
from dataclasses import dataclass

from raykto.workers.storage import Location

PART_BYTES = 4 << 20  # by size, not by rows, so that long rows at the end of a file keep every core busy


@dataclass(frozen=True)
class Part:
    """A range of a source's bytes, row groups or rows."""

    start: int
    end: int
    first_line: int


def _line_ends(block: bytes) -> int:
    """As Python's text streams count them."""
    returns = block.count(b"\r") - block.count(b"\r\n") if b"\r" in block else 0
    return block.count(b"\n") + returns


def line_parts(file: Location) -> Iterator[Part]:
    """Whole lines. A cut does not move when lines are appended, so the earlier parts' tokens stay cached."""
    start = read = 0
    line, pending, last_byte = 1, 0, b""
    with file.open() as stream:
        while block := stream.read(PART_BYTES):
            cut = block.rfind(b"\n") + 1
            pending -= last_byte + block[:1] == b"\r\n"
            if cut:
                yield Part(start, read + cut, line)
                start, line, pending = read + cut, line + pending + _line_ends(block[:cut]), 0
            pending += _line_ends(block[cut:])
            read, last_byte = read + len(block), block[-1:]
    if start < read:
        yield Part(start, read, line)


def counted_parts(sizes: list[int], rows: list[int]) -> Iterator[Part]:
    """Runs of row groups, each of at least PART_BYTES."""
    start, size, line = 0, 0, 1
    for end, added in enumerate(sizes, 1):
        size += added
        if size >= PART_BYTES or end == len(sizes):
            yield Part(start, end, line)
            start, size, line = end, 0, line + sum(rows[start:end])


def even_parts(rows: int, size: int) -> list[Part]:
    step = max(1, rows * PART_BYTES // max(1, size))
    return [Part(start, min(start + step, rows), start + 1) for start in range(0, rows, step)]
