"""What an actor of the prepare stage does: read a part of a source, and tokenize and truncate a shard."""

import pickle
import sys
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

import pyarrow as pa

from raykto.orchestrator.data.cache import Cache, key_of
from raykto.orchestrator.data.parts import Part
from raykto.orchestrator.data.reading import Reader, Reading
from raykto.orchestrator.data.sources import Stamp
from raykto.workers.errors import RunError
from raykto.workers.prepare.conversations import find_conversations
from raykto.workers.prepare.shortening import shortener
from raykto.workers.prepare.tokenization import Tokenizer, TokenizerSpec, tokenize_shard
from raykto.workers.prepare.truncation import truncate_shard


class Effort(Enum):
    """What a shard took."""

    CACHED = 0
    TRUNCATED = 1
    TOKENIZED = 2


@dataclass(frozen=True)
class ReadTask:
    source: bytes  # pickled, since a dataset opens its files as it is unpickled
    stamps: list[Stamp]
    part: Part | None


@dataclass(frozen=True)
class Done:
    effort: Effort = Effort.CACHED
    reading: Reading | None = None  # of a ReadTask, if the node sees its source


@dataclass
class Preparer:
    cache: Cache
    reader: Reader
    spec: TokenizerSpec
    tokenizer_key: str

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        """Only an actor, whose process ends with it, may ask for this."""
        if not self.spec.trust_remote_code:
            sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # transformers would import it for nothing
        return Tokenizer(self.spec)

    def _tokens_key(self, shard: str) -> str:
        return key_of(shard, self.tokenizer_key)

    def truncated_key(self, shard: str) -> str:
        return key_of(self._tokens_key(shard), self.reader.config.max_length, self.reader.config.truncation_mode)

    def _records(self, shard: str) -> pa.Table:
        entry = self.cache.get("records", shard)
        if entry is None:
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

    def _prepare(self, shard: str) -> Effort:
        if self.cache.get("truncated", self.truncated_key(shard)):
            return Effort.CACHED
        entry, effort = self.cache.get("tokens", self._tokens_key(shard)), Effort.TRUNCATED
        if entry is None:
            tokens, rejects = tokenize_shard(self._records(shard), self._tokenizer)
            entry = self.cache.put("tokens", self._tokens_key(shard), tokens, {"rejects": rejects})
            effort = Effort.TOKENIZED
        else:
            tokens = entry.table()
        self.conversations(shard)
        config = self.reader.config
        shorten = shortener(lambda: (self._records(shard), self._tokenizer), config.max_length)
        truncated = truncate_shard(tokens, config.max_length, config.truncation_mode, shorten)
        self.cache.put("truncated", self.truncated_key(shard), truncated, entry.info)
        return effort

    def _read(self, task: ReadTask) -> Done:
        if not all(stamp.holds() for stamp in task.stamps):
            return Done()
        source = pickle.loads(task.source)
        reading = Reading(source.name, source.held_out)
        for shard in self.reader.shards(source, reading, task.part):
            reading.shards.append(self.cache.put_records(shard))
        # The further shards of a source that cannot be cut are left for all actors to share.
        return Done(self._prepare(reading.shards[0]) if reading.shards else Effort.CACHED, reading)

    def __call__(self, task: ReadTask | str) -> Done:
        return self._read(task) if isinstance(task, ReadTask) else Done(self._prepare(task))
