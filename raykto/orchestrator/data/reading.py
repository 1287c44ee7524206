"""Checks every row of a source, and cuts the good ones into RECORDS shards."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from raykto.orchestrator.data import parts
from raykto.orchestrator.data.cache import Cache, key_of
from raykto.orchestrator.data.parts import Part
from raykto.orchestrator.data.readers import NESTING_LIMIT, ROW_LIMIT, TOO_DEEP, TOO_LONG, Rows
from raykto.orchestrator.data.sources import Source
from raykto.workers.config import Config
from raykto.workers.errors import BrokenRow, UsageError, excerpt
from raykto.workers.kinds import Needs
from raykto.workers.prepare.layouts import Layout, known_names
from raykto.workers.records import RECORDS, Reject, hash64

SAMPLE_ROWS = 200


@dataclass
class Reading:
    """What came of one source, or of a part of it."""

    name: str
    held_out: bool
    layout: str = ""
    unit: str = "line"
    rows: int = 0
    shards: list[str] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)

    def place(self, line: int, id: str | None = None) -> str:
        return f"{self.name}, {self.unit} {line}" + (f" (id {id})" if id else "")

    def reject(self, reject: Reject, skip: bool) -> None:
        if not skip:
            place = self.place(reject["line"], reject["id"])
            raise UsageError(f"{place}: {reject['reason']}. --skip_broken_rows sets such rows aside.")
        self.rejects.append(reject)

    def extend(self, later: "Reading") -> None:
        self.layout, self.unit = later.layout, later.unit
        self.rows += later.rows
        self.shards += later.shards
        self.rejects += later.rejects


def _deeper_than(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    members = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_deeper_than(member, levels - 1) for member in members)


def _encode(row: Any, layout: Layout) -> tuple[int, bytes]:
    """The row's group, and its Record as JSON."""
    if not isinstance(row, dict):
        raise row if isinstance(row, BrokenRow) else BrokenRow("it is not a JSON object")
    try:
        record = layout.record(row)
        text = json.dumps(vars(record), ensure_ascii=False, default=str).encode()
        group = layout.group(row) or repr(record.prompt or (record.answers, record.tokens))
    except RecursionError:
        raise BrokenRow(TOO_DEEP) from None
    except UnicodeError:
        raise BrokenRow("it holds half of a surrogate pair, as from an emoji that was cut in two") from None
    if len(text) > ROW_LIMIT and len(text.decode()) > ROW_LIMIT:
        raise BrokenRow(TOO_LONG)
    if text.count(b"[") + text.count(b"{") > NESTING_LIMIT and _deeper_than(vars(record), NESTING_LIMIT):
        raise BrokenRow(TOO_DEEP)
    return hash64(group.encode(errors="replace")), text


def _as_given(row: Any) -> Any:
    row = row.row if isinstance(row, BrokenRow) else row
    return None if _deeper_than(row, NESTING_LIMIT) else json.loads(json.dumps(row, default=repr))


@contextmanager
def _reading(source: Source) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise UsageError(f"Cannot read {source.name}: {str(error).splitlines()[0]}") from None


@dataclass(frozen=True)
class Reader:
    config: Config
    needs: Needs
    shard_bytes: int = field(default_factory=lambda: parts.PART_BYTES)

    def _open(self, source: Source, reading: Reading) -> tuple[Layout, Rows]:
        """The source's first rows decide the layout of all its parts."""
        reading.unit, rows = source.rows(self.config.encoding, known_names(self.config.columns))
        first = list(islice(rows, SAMPLE_ROWS))
        sample = [row for _, row in first if isinstance(row, dict)]
        if not first:
            raise UsageError(f"{source.name} has no rows.")
        if not sample:
            line, row = first[0]
            reason = getattr(row, "reason", "not an object")
            raise UsageError(f"{source.name} has no rows that can be read ({reading.unit} {line}: {reason}).")
        layout = Layout(source.name, sample, self.config.columns, self.needs, self.config.label_threshold)
        reading.layout = str(layout)
        return layout, chain(first, rows)

    def _checked(self, rows: Rows, layout: Layout, reading: Reading) -> Iterator[tuple[int, str | None, int, bytes]]:
        for line, row in rows:
            reading.rows += 1
            id = layout.get(row, "id") if isinstance(row, dict) else None
            id = None if id is None else excerpt(str(id), 200).encode(errors="replace").decode()
            try:
                yield line, id, *_encode(row, layout)
            except BrokenRow as error:
                reject = Reject(line=line, id=id, reason=error.reason, row=_as_given(row))
                reading.reject(reject, self.config.skip_broken_rows)

    def check_start(self, source: Source) -> None:
        """Most mistakes show in the first rows, and need not wait for a cluster."""
        reading = Reading(source.name, source.held_out)
        with _reading(source):
            layout, rows = self._open(source, reading)
            list(self._checked(islice(rows, SAMPLE_ROWS), layout, reading))

    def parts(self, source: Source) -> list[Part | None]:
        """None stands for a source that can only be read whole."""
        with _reading(source):
            found = source.parts(self.config.encoding)
        return [*found] if len(found) > 1 else [None]

    def shards(self, source: Source, reading: Reading, part: Part | None = None) -> Iterator[pa.Table]:
        """Yield the shards, and fill in `reading`."""
        with _reading(source):
            layout, rows = self._open(source, reading)
            if part:
                _, rows = source.rows(self.config.encoding, known_names(self.config.columns), part)
            # A part is about one shard's worth, and should not leave a crumb over.
            limit = self.shard_bytes * (1 if part is None else 3)
            shard, size = [], 0
            for record in self._checked(rows, layout, reading):
                shard.append(record)
                size += len(record[-1]) + 200
                if size >= limit:
                    yield pa.table(list(zip(*shard, strict=True)), schema=RECORDS)
                    shard, size = [], 0
            if shard:
                yield pa.table(list(zip(*shard, strict=True)), schema=RECORDS)

    def _key(self, source: Source) -> str:
        config = self.config
        how = asdict(config.columns), config.encoding, config.label_threshold, config.skip_broken_rows, self.needs
        return key_of(source.digest, how)

    def cached(self, source: Source, cache: Cache) -> Reading | None:
        entry = cache.get("sources", self._key(source))
        if entry and all(cache.get_many("records", entry.info["shards"])):
            return Reading(source.name, source.held_out, **entry.info)
        return None

    def remember(self, source: Source, reading: Reading, cache: Cache) -> None:
        if source.current_digest() != source.digest:
            raise UsageError(f"{source.name} changed while it was being read. Train on a copy.")
        info = {name: value for name, value in vars(reading).items() if name not in ("name", "held_out")}
        cache.put("sources", self._key(source), pa.table({}), info)
