"""A few numbers per prepared row: enough to plan and report without reading tokens."""

import numpy as np
import pyarrow as pa

from raykto.workers.errors import UsageError
from raykto.workers.records import CONVERSATIONS, TRUNCATED, Array

_NAMES = [member.name for member in TRUNCATED if pa.types.is_primitive(member.type)]
_FIELDS = [*map(TRUNCATED.field, _NAMES), *CONVERSATIONS]
_DTYPE = np.dtype([("source", np.int32), *((member.name, member.type.to_pandas_dtype()) for member in _FIELDS)])


def index_shard(shard: pa.Table, conversations: pa.Table, source: int) -> Array:
    index = np.empty(len(shard), _DTYPE)
    index["source"] = source
    for name in _NAMES:
        index[name] = shard[name].to_numpy()
    for name in CONVERSATIONS.names:
        index[name] = conversations[name].to_numpy()[index["record"]]
    return index


def join_indexes(indexes: list[Array]) -> Array:
    """One structured array for all shards, with records numbered through."""
    first = 0
    for index in indexes:
        index["record"] += first
        first = int(index["record"].max(initial=first - 1)) + 1
    return np.concatenate([np.empty(0, _DTYPE), *indexes])


def held_out(index: Array, fraction: float, by_group: bool) -> Array:
    """Which rows are for evaluation. Hashes decide, so the seed and the order of the file do not."""
    units = index["group"]
    distinct = np.unique(units[index["length"] > 0])
    if len(distinct) < 2:
        raise UsageError(f"--eval_fraction needs at least two distinct {'groups' if by_group else 'prompts'}.")
    count = min(max(1, round(fraction * len(distinct))), len(distinct) - 1)
    return units >= distinct[-count]
