"""Checks every row of a source, and cuts the good ones into RECORDS shards. Runs on the driver, before Ray starts."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from raykto.orchestrator.cache import Cache, key_of
from raykto.orchestrator.logs import Progress
from raykto.orchestrator.stages.readers import NESTING_LIMIT, ROW_LIMIT, TOO_DEEP, TOO_LONG
from raykto.orchestrator.stages.sources import Source
from raykto.workers.config import Config
from raykto.workers.errors import BrokenRow, UsageError
from raykto.workers.kinds import Needs
from raykto.workers.prepare.layouts import Layout, known_names
from raykto.workers.records import RECORDS, hash64

SHARD_BYTES = 4 << 20  # by size, not by rows, so that long rows at the end of a file keep every core busy
SAMPLE_ROWS = 200


@dataclass
class Reading:
    """What came of one source."""

    name: str
    held_out: bool
    layout: str = ""
    unit: str = "line"
    rows: int = 0
    shards: list[str] = field(default_factory=list)
    rejects: list[dict[str, Any]] = field(default_factory=list)

    def place(self, line: int, id: str | None = None) -> str:
        return f"{self.name}, {self.unit} {line}" + (f" (id {id})" if id else "")

    def reject(self, reject: dict[str, Any], skip: bool) -> None:
        if not skip:
            place = self.place(reject["line"], reject["id"])
            raise UsageError(f"{place}: {reject['reason']}. --skip_broken_rows sets such rows aside.")
        self.rejects.append(reject)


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


def record_shards(source: Source, reading: Reading, config: Config, needs: Needs) -> Iterator[pa.Table]:
    """Yield the shards, and fill in `reading`."""
    try:
        reading.unit, rows = source.rows(config.encoding, known_names(config.columns))
        first = list(islice(rows, SAMPLE_ROWS))
        if not (sample := [row for _, row in first if isinstance(row, dict)]):
            reason = (
                f" ({reading.unit} {first[0][0]}: {getattr(first[0][1], 'reason', 'not an object')})" if first else ""
            )
            raise UsageError(f"{source.name} has no rows{' that can be read' if first else ''}{reason}.")
        layout = Layout(source.name, sample, config.columns, needs, config.label_threshold)
        reading.layout, shard, size = str(layout), [], 0
        for line, row in chain(first, rows):
            reading.rows += 1
            id = layout.get(row, "id") if isinstance(row, dict) else None
            id = None if id is None else str(id)[:200].encode(errors="replace").decode()
            try:
                shard.append((line, id, *_encode(row, layout)))
            except BrokenRow as error:
                reject = {"line": line, "id": id, "reason": error.reason, "row": _as_given(row)}
                reading.reject(reject, config.skip_broken_rows)
                continue
            if (size := size + len(shard[-1][-1]) + 200) >= SHARD_BYTES:
                yield pa.table(list(zip(*shard, strict=True)), schema=RECORDS)
                shard, size = [], 0
        if shard:
            yield pa.table(list(zip(*shard, strict=True)), schema=RECORDS)
    except (OSError, pa.ArrowException) as error:
        raise UsageError(f"Cannot read {source.name}: {str(error).splitlines()[0]}") from None


def read_cached(source: Source, cache: Cache, config: Config, needs: Needs) -> Reading:
    how = asdict(config.columns), config.encoding, config.label_threshold, config.skip_broken_rows, needs
    key = key_of(source.digest, how)
    if (entry := cache.get("sources", key)) and all(cache.get_many("records", entry.info["shards"])):
        return Reading(source.name, source.held_out, **entry.info)
    reading, progress = Reading(source.name, source.held_out), Progress("read     ", 0, f"rows of {source.name}")
    for shard in record_shards(source, reading, config, needs):
        reading.shards.append(cache.put_by_content("records", shard, compression="lz4"))
        progress.count(reading.rows)
    if source.current_digest() != source.digest:
        raise UsageError(f"{source.name} changed while it was being read. Train on a copy.")
    cache.put(
        "sources",
        key,
        pa.table({}),
        {name: value for name, value in vars(reading).items() if name not in ("name", "held_out")},
    )
    return reading
