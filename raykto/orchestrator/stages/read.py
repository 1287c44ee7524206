"""The part of reading that needs no cluster, so that most mistakes in the data are refused before Ray starts."""

import time
from dataclasses import dataclass

from raykto.orchestrator.data.cache import Cache
from raykto.orchestrator.data.reading import Reader, Reading
from raykto.orchestrator.data.sources import Source
from raykto.orchestrator.logs import Progress
from raykto.orchestrator.planning.inputs import Inputs

SOURCES_CHECKED = 16


@dataclass(frozen=True)
class Readings:
    done: list[Reading | None]  # for each source; None where the cluster has yet to read it
    seconds: float


def read_here(source: Source, reader: Reader, cache: Cache) -> Reading:
    reading = Reading(source.name, source.held_out)
    progress = Progress("read     ", 0, f"rows of {source.name}")
    for shard in reader.shards(source, reading):
        reading.shards.append(cache.put_records(shard))
        progress.count(reading.rows)
    reader.remember(source, reading, cache)
    return reading


def read(inputs: Inputs) -> Readings:
    started, reader, cache = time.monotonic(), inputs.reader, inputs.cache
    done = [reader.cached(source, cache) for source in inputs.sources]
    unread = [at for at, reading in enumerate(done) if reading is None]
    # Less than one part would be one task, which the driver finishes before an actor has started.
    if sum(stamp.size for at in unread for stamp in inputs.sources[at].stamps) < reader.shard_bytes:
        for at in unread:
            done[at] = read_here(inputs.sources[at], reader, cache)
    else:
        for at in unread[:SOURCES_CHECKED]:
            reader.check_start(inputs.sources[at])
    return Readings(done, time.monotonic() - started)
