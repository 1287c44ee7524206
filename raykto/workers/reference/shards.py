"""Scores shards of a plan's sequences, with an engine that loads when it is first needed."""

import gc
import time

from raykto.workers.plan import load_sequences
from raykto.workers.records import Array
from raykto.workers.reference.scorer import Scored, Scorer, ScorerSpec, load_scorer
from raykto.workers.token_store import TokenStore


class ShardScorer:
    def __init__(self, spec: ScorerSpec, store: TokenStore) -> None:
        self._spec, self._store = spec, store
        self._scorer: Scorer | None = None  # not here, where an error would be reported as a dead actor

    def __call__(self, slots: Array) -> Scored:
        self._scorer = self._scorer or load_scorer(self._spec)
        started = time.perf_counter()
        logps = self._scorer.token_logps(load_sequences(self._store, slots))
        return Scored(logps, slots["length"], time.perf_counter() - started)

    def release(self) -> None:
        """Free the GPU now, and not when the process has ended."""
        if self._scorer and self._spec.gpus and self._spec.engine == "torch":
            import torch

            self._scorer = None
            gc.collect()
            torch.cuda.empty_cache()
