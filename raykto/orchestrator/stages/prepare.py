"""Reads, tokenizes and truncates in a Ray Data actor pool. Each result is cached; a full hit starts no actor."""

import pickle
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from raykto.orchestrator.cluster.connection import end_helpers
from raykto.orchestrator.cluster.pools import PoolFailure, map_on_cpus
from raykto.orchestrator.data.cache import Entry
from raykto.orchestrator.data.dataset import Data, assemble
from raykto.orchestrator.data.reading import Reading
from raykto.orchestrator.data.summary import RowCounts, summarize
from raykto.orchestrator.logs import Progress, log
from raykto.orchestrator.planning.inputs import Inputs
from raykto.orchestrator.planning.resources import Resources
from raykto.orchestrator.stages.preparer import Done, Effort, Preparer, ReadTask
from raykto.orchestrator.stages.read import Readings, read_here
from raykto.workers.errors import RunError
from raykto.workers.prepare.index import index_shard
from raykto.workers.token_store import TokenStore


@dataclass(frozen=True)
class Prepared:
    data: Data
    rows: RowCounts
    cached: bool
    shards: int
    tokenized_shards: int
    seconds: float


class _Pool:
    """Outlives its actors' failures, and counts what the shards took."""

    def __init__(self, preparer: Preparer, cpus: int) -> None:
        self.preparer, self._cpus = preparer, cpus
        self.efforts: Counter[Effort] = Counter()
        self._failures_left = preparer.reader.config.max_failures

    def run(self, tasks: list[Any], unit: str) -> Iterator[Done]:
        progress, done = Progress("prepare  ", len(tasks), unit), 0
        while done < len(tasks):
            try:
                for result in map_on_cpus(self.preparer, tasks[done:], min(len(tasks) - done, self._cpus)):
                    self.efforts[result.effort] += 1
                    done += 1
                    progress.show(done)
                    yield result
            except PoolFailure as failure:
                if not self._failures_left:
                    raise RunError(f"Preparing failed more often than --max_failures allows.\n{failure}") from None
                self._failures_left -= 1
                cause = str(failure).strip().splitlines()[-1]
                log.warning("A tokenizing actor failed; going on from the finished shards. %s", cause)


def _read_the_rest(inputs: Inputs, done: list[Reading | None], pool: _Pool) -> list[Reading]:
    owners, tasks, readings = [], [], []
    for at, (source, reading) in enumerate(zip(inputs.sources, done, strict=True)):
        readings.append(reading or Reading(source.name, source.held_out))
        if reading is None:
            pickled = pickle.dumps(source)
            parts = inputs.reader.parts(source)
            tasks += [ReadTask(pickled, source.stamps, part) for part in parts]
            owners += [at] * len(parts)
    unseen = set()
    for result, at in zip(pool.run(tasks, "parts"), owners, strict=True):
        if result.reading is None:
            unseen.add(at)
        else:
            readings[at].extend(result.reading)
    for at in dict.fromkeys(owners):
        source = inputs.sources[at]
        if at in unseen:
            log.info("Not every node sees %s, so the driver reads it.", source.name)
            readings[at] = read_here(source, inputs.reader, inputs.cache)
        else:
            inputs.reader.remember(source, readings[at], inputs.cache)
    return readings


def _truncated(shards: list[str], pool: _Pool) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    cache, key, missing = pool.preparer.cache, pool.preparer.truncated_key, shards
    while missing:
        found = zip(missing, cache.get_many("truncated", map(key, missing)), strict=True)
        entries |= {shard: entry for shard, entry in found if entry}
        missing = [shard for shard in missing if shard not in entries]
        list(pool.run(missing, "shards"))
    return entries


def prepare(inputs: Inputs, early: Readings, resources: Resources) -> Prepared:
    started, request = time.monotonic(), inputs.request
    preparer = Preparer(inputs.cache, inputs.reader, inputs.tokenizer, inputs.tokenizer_key)
    pool = _Pool(preparer, resources.cpus)
    readings = _read_the_rest(inputs, early.done, pool)
    entries = _truncated(list(dict.fromkeys(shard for reading in readings for shard in reading.shards)), pool)
    end_helpers()
    files, indexes = [], []
    for source, reading in enumerate(readings):
        for shard in reading.shards:
            for reject in entries[shard].info["rejects"]:
                reading.reject(reject, request.config.skip_broken_rows)
            files.append(entries[shard].file)
            indexes.append(index_shard(entries[shard].table(), preparer.conversations(shard), source))
    data = assemble(request, readings, indexes, TokenStore(files, list(map(len, indexes))))
    return Prepared(
        data,
        summarize(data, request),
        cached=pool.efforts.keys() <= {Effort.CACHED},
        shards=len(entries),
        tokenized_shards=pool.efforts[Effort.TOKENIZED],
        seconds=early.seconds + time.monotonic() - started,
    )
