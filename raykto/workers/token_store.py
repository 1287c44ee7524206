"""Random access to prepared rows, without holding their tokens in memory."""

import tempfile
from collections import OrderedDict
from typing import Any

import numpy as np
import pyarrow as pa

from raykto.workers.records import Sequence, TokenColumn, deserialize
from raykto.workers.storage import Location

OPEN_SHARDS = 256


class TokenStore:
    """Rows are numbered through all shards. A remote shard is copied to local disk when first read."""

    def __init__(self, shards: list[Location], row_counts: list[int]) -> None:
        self._shards, self._row_counts = shards, row_counts
        self._starts = np.cumsum([0, *row_counts])
        self._open: OrderedDict[int, list[TokenColumn]] = OrderedDict()
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenStore, (self._shards, self._row_counts)

    def table(self, shard: int) -> pa.Table:
        location = self._shards[shard]
        if self._scratch is None and not location.is_local:
            self._scratch = tempfile.TemporaryDirectory(prefix="raykto-tokens-")
        return deserialize(pa.memory_map(str(location.fetch(self._scratch.name if self._scratch else ""))))

    def row(self, row: int) -> Sequence:
        """A row as stored, with all of its completion."""
        shard = self._shard_of(row)
        if shard not in self._open:
            table = self.table(shard)
            self._open[shard] = [TokenColumn(table[name]) for name in ("prompt_ids", "completion_ids", "labels")]
            if len(self._open) > OPEN_SHARDS:
                self._open.popitem(last=False)
        self._open.move_to_end(shard)
        prompt, completion, labels = (column[row - self._starts[shard]].copy() for column in self._open[shard])
        return Sequence(prompt, completion, labels if len(labels) else None)

    def sequence(self, prompt_row: int, answer_row: int, length: int) -> Sequence:
        answer = self.row(answer_row)
        prompt = answer.prompt if prompt_row == answer_row else self.row(prompt_row).prompt
        return Sequence(prompt, answer.completion[:length], None if answer.labels is None else answer.labels[:length])

    def id(self, row: int) -> str | None:
        shard = self._shard_of(row)
        return self.table(shard)["id"][row - int(self._starts[shard])].as_py()

    def _shard_of(self, row: int) -> int:
        return int(self._starts.searchsorted(row, side="right")) - 1
