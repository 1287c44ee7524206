"""Tokenizes and truncates shards in a Ray Data actor pool. Both results are cached; a full hit starts no actor."""

import pickle
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from raykto.orchestrator.cache import Cache, Entry, key_of
from raykto.orchestrator.cluster import end_helpers
from raykto.orchestrator.data import Data, assemble
from raykto.orchestrator.environments import tokenizer_environment
from raykto.orchestrator.inputs import Inputs
from raykto.orchestrator.logs import Progress, log
from raykto.orchestrator.resources import Resources
from raykto.orchestrator.stages.reading import Reading
from raykto.workers.config import TruncationMode
from raykto.workers.errors import RunError, UsageError
from raykto.workers.prepare.conversations import find_conversations
from raykto.workers.prepare.index import index_shard
from raykto.workers.prepare.shortening import shortener
from raykto.workers.prepare.tokenization import Tokenizer, TokenizerSpec, tokenize_shard
from raykto.workers.prepare.truncation import truncate_shard
from raykto.workers.token_store import TokenStore


@dataclass
class Preparer:
    cache: Cache
    spec: TokenizerSpec
    tokenizer_key: str
    max_length: int
    mode: TruncationMode

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Only an actor, whose process ends with it, may ask for this."""
        if not self.spec.trust_remote_code:
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # transformers would import it for nothing
        return Tokenizer(self.spec)

    def tokens_key(self, shard: str) -> str:
        return key_of(shard, self.tokenizer_key)

    def truncated_key(self, shard: str) -> str:
        return key_of(self.tokens_key(shard), self.max_length, self.mode)

    def _records(self, shard: str) -> pa.Table:
        if not (entry := self.cache.get("records", shard)):
            raise RunError(f"A shard vanished from {self.cache.root}. Run the same command again.")
        return entry.table()

    def conversations(self, shard: str) -> pa.Table:
        """An actor caches these beside the tokens. Release 0.1.0 did not, so for its shards the driver does."""
        if entry := self.cache.get("conversations", shard):
            return entry.table()
        table = find_conversations(self._records(shard))
        with suppress(OSError):  # a cache may be read-only
            self.cache.put("conversations", shard, table, {})
        return table

    def _prepare(self, shard: str) -> bool:
        """Return whether the shard had to be tokenized."""
        if entry := self.cache.get("tokens", self.tokens_key(shard)):
            tokens, info = entry.table(), entry.info
        else:
            tokens, rejects = tokenize_shard(self._records(shard), self.tokenizer)
            info = self.cache.put("tokens", self.tokens_key(shard), tokens, {"rejects": rejects}).info
        self.conversations(shard)
        shorten = shortener(lambda: (self._records(shard), self.tokenizer), self.max_length)
        self.cache.put(
            "truncated", self.truncated_key(shard), truncate_shard(tokens, self.max_length, self.mode, shorten), info
        )
        return entry is None

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        try:
            return {"tokenized": np.array([self._prepare(str(batch["item"][0]))]), "error": np.array([b""])}
        except (UsageError, RunError) as error:  # as a value, since Ray Data would wrap it in a traceback
            return {"tokenized": np.array([False]), "error": np.array([pickle.dumps(error)], object)}


def _run_pool(settings: tuple[Any, ...], shards: list[str], actors: int) -> int:
    """The items are only names, so no read task competes with the actors for a CPU."""
    import ray.data

    pool = ray.data.ActorPoolStrategy(size=actors, max_tasks_in_flight_per_actor=2)
    results = ray.data.from_items(shards, override_num_blocks=len(shards)).map_batches(
        Preparer,
        fn_constructor_args=settings,
        batch_size=1,
        compute=pool,
        num_cpus=1,
        max_restarts=0,  # the whole pool is run again instead, on the shards still missing
        max_task_retries=0,
        runtime_env=tokenizer_environment(),
    )
    progress, tokenized = Progress("prepare  ", len(shards), "shards"), 0
    for done, result in enumerate(results.iter_rows(), 1):
        if result["error"]:
            raise pickle.loads(result["error"])
        tokenized += bool(result["tokenized"])
        progress.show(done)
    return tokenized


def prepare(inputs: Inputs, readings: list[Reading], resources: Resources) -> tuple[Data, dict[str, Any]]:
    from ray.exceptions import RayError

    config, cache = inputs.request.config, inputs.cache
    settings = cache, inputs.tokenizer, inputs.tokenizer_key, config.max_length, config.truncation_mode
    preparer = Preparer(*settings)
    key = preparer.truncated_key
    shards = list(dict.fromkeys(shard for reading in readings for shard in reading.shards))
    entries: dict[str, Entry | None] = dict(zip(shards, cache.get_many("truncated", map(key, shards)), strict=True))
    missing, tokenized = [shard for shard, entry in entries.items() if entry is None], 0
    cached, failures = not missing, 0
    while missing:
        try:
            tokenized += _run_pool(settings, missing, min(len(missing), resources.cpus))
        except RayError as error:
            if (failures := failures + 1) > config.max_failures:
                raise
            log.warning("A tokenizing actor failed; going on from the finished shards. %s", type(error).__name__)
        entries |= zip(missing, cache.get_many("truncated", map(key, missing)), strict=True)
        missing = [shard for shard in missing if entries[shard] is None]
    end_helpers()
    files, indexes = [], []
    for source, reading in enumerate(readings):
        for shard in reading.shards:
            entry = entries[shard]
            assert entry
            for reject in entry.info["rejects"]:
                reading.reject(reject, config.skip_broken_rows)
            files.append(entry.file)
            indexes.append(index_shard(entry.table(), preparer.conversations(shard), source))
    data = assemble(inputs.request, readings, indexes, TokenStore(files, list(map(len, indexes))))
    return data, {"cached": cached, "shards": len(shards), "tokenized_shards": tokenized}
