"""Log-probs of sequences, looked up by their tokens, and their place in the cache."""

import numpy as np
import pyarrow as pa

from raykto.orchestrator.data.cache import Cache
from raykto.workers.plan import score_keys
from raykto.workers.records import SCORES, Array
from raykto.workers.reference.scorer import Scored

_PER_TOKEN = "token_logps"


class ScoreTable:
    """One entry for each distinct sequence that is wanted. It starts with what the cache has under `identity`."""

    def __init__(self, slots: Array, cache: Cache, identity: str, per_token: bool) -> None:
        self._keys, first = np.unique(score_keys(slots), return_index=True)
        self.slots = slots[first]
        self._cache = cache
        self.kind = f"{'token-' * per_token}scores/{identity}"
        self._per_token = per_token
        self._logps = np.full(len(first), np.nan)
        self._token_logps: dict[int, Array] = {}
        for entry in cache.everything(self.kind):
            self._take(entry.table())

    def _find(self, keys: Array) -> tuple[Array, Array]:
        places = np.minimum(self._keys.searchsorted(keys), len(self._keys) - 1)
        return places, self._keys[places] == keys

    def _take(self, table: pa.Table) -> None:
        places, is_wanted = self._find(np.frombuffer(table["key"].chunk(0).buffers()[1], "S16", len(table)))
        self._logps[places[is_wanted]] = table["logp"].to_numpy()[is_wanted]
        if self._per_token:
            rows = table[_PER_TOKEN].to_numpy()[is_wanted]
            self._token_logps.update(zip(places[is_wanted].tolist(), rows, strict=True))

    def add(self, slots: Array, scored: Scored) -> None:
        keys = pa.Array.from_buffers(pa.binary(16), len(slots), [None, pa.py_buffer(score_keys(slots).tobytes())])
        table = pa.table([keys, scored.sums()], schema=SCORES)
        if self._per_token:
            table = table.append_column(_PER_TOKEN, pa.array(scored.token_logps(), pa.list_(pa.float64())))
        self._cache.put_by_content(self.kind, table)
        self._take(table)

    def summed(self, slots: Array) -> Array:
        """In the shape of `slots`. NaN where a sequence is not wanted, or not yet scored."""
        places, is_wanted = self._find(score_keys(slots))
        return np.where(is_wanted, self._logps[places], np.nan)

    def per_token(self, slots: Array) -> list[Array]:
        """For each completion token; 0 where it is not scored."""
        places, is_wanted = self._find(score_keys(slots))
        assert self._per_token and is_wanted.all()
        return [self._token_logps[place] for place in places.tolist()]

    def missing(self, slots: Array) -> Array:
        return slots[np.isnan(self.summed(slots))]
