"""A model and sequences in, log-probs out: from the cache, or else from a pool of scorers."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from raykto.orchestrator.cluster.environments import scorer_environment
from raykto.orchestrator.cluster.pools import scorer_pool
from raykto.orchestrator.data.cache import Cache
from raykto.orchestrator.data.dataset import Data
from raykto.orchestrator.data.scores import ScoreTable
from raykto.orchestrator.logs import Progress, log
from raykto.orchestrator.planning.scoring import ScoringPlan
from raykto.workers.errors import ReferenceMismatch, RunError, UsageError
from raykto.workers.records import CONVERSATIONS, Array
from raykto.workers.reference.scorer import Engine, ScorerSpec, disagreement
from raykto.workers.reference.shards import ShardScorer

SHARD_TOKENS = {False: 16384, True: 262144}  # by whether on a GPU: about a minute of work at most
SAMPLE = 8  # sequences on which two engines are compared


@dataclass(frozen=True)
class Scores:
    table: ScoreTable
    engine: Engine
    identity: str
    new_sequences: int
    busy_seconds: float  # per scorer, without starting it and loading its model
    seconds: float


def _shards(slots: Array, index: Array, tokens: int) -> list[Array]:
    """Sequences that share a system prompt or a conversation stand together. A cut falls between conversations, or
    inside one that alone is over `tokens`."""
    system, conversation, branch = (index[name][slots["prompt_row"]] for name in CONVERSATIONS.names)
    order = np.lexsort((slots["prompt_length"], branch, conversation, system))
    slots, conversation = slots[order], conversation[order]
    is_first = np.r_[True, conversation[1:] != conversation[:-1]]
    prompt_tokens = np.where(is_first, slots["prompt_length"], np.diff(slots["prompt_length"], prepend=0).clip(0))
    before = np.cumsum(np.r_[0, slots["length"] + prompt_tokens], dtype=np.int64)[:-1]
    at_first = np.maximum.accumulate(before * is_first)
    number = (at_first + (before - at_first) // tokens * tokens) // tokens
    return np.split(slots, np.flatnonzero(np.diff(number)) + 1)


class Scoring:
    """Takes the plan's first engine that works. A run that has trained on one engine's scores is `pinned` to it."""

    def __init__(self, plan: ScoringPlan, data: Data, cache: Cache, pinned: Engine | None = None) -> None:
        self._plan, self._data, self._cache = plan, data, cache
        self._engines = plan.engines()
        if pinned and pinned not in self._engines:
            raise UsageError(f"This run has trained on {pinned}'s scores. Keep that engine, or give another --output.")
        if pinned:
            self._engines = [pinned]
        if len(self._engines) > 1 and cache.get("rejected", plan.identity(self.engine)):
            del self._engines[0]

    @property
    def engine(self) -> Engine:
        return self._engines[0]

    def cached(self, slots: Array, per_token: bool = False) -> ScoreTable:
        return ScoreTable(slots, self._cache, self._plan.identity(self.engine), per_token)

    def score(self, slots: Array, per_token: bool = False, check_cached: bool = False) -> Scores:
        """`check_cached` is for a caller that has no way of its own to tell a stale cache."""
        started = time.monotonic()
        while True:
            try:
                table = self.cached(slots, per_token)
                new_sequences = len(table.missing(table.slots))
                busy_seconds = self._fill(table) if new_sequences else 0.0
                if check_cached and not new_sequences and self._plan.torch_fits:
                    sample = table.slots[:SAMPLE]
                    self._compare(sample, table.summed(sample), self._plain_scores(sample), "cached")
            except Exception as error:  # vLLM has many ways not to support a model
                self._reject(error)
                continue
            identity = self._plan.identity(self.engine)
            return Scores(table, self.engine, identity, new_sequences, busy_seconds, time.monotonic() - started)

    def score_for(self, use: Callable[[Scores], None], slots: Array, check_cached: bool) -> None:
        """Where `use` shows the scores to be wrong, it is called again with the next engine's."""
        while True:
            scores = self.score(slots, check_cached=check_cached)
            try:
                return use(scores)
            except ReferenceMismatch as mismatch:
                self._reject(mismatch)

    def _reject(self, error: Exception) -> None:
        """Pass on to the next engine, or raise where there is none. Disagreement is remembered for later runs."""
        identity = self._plan.identity(self.engine)
        if len(self._engines) == 1:
            if not isinstance(error, ReferenceMismatch):
                raise error
            folder = self._cache.root / "scores" / identity
            other = "" if self.engine == "torch" else ", or give --reference.engine torch"
            raise ReferenceMismatch(f"{error} Delete {folder} to score again{other}.") from None
        reason = (str(error).strip() or type(error).__name__).splitlines()[-1]
        log.warning("%s cannot be used, so the torch scorer takes over: %s", self.engine, reason)
        if isinstance(error, ReferenceMismatch):
            self._cache.put("rejected", identity, pa.table({}), {"reason": str(error)})
        del self._engines[0]

    def _pool(self, spec: ScorerSpec, most: int) -> AbstractContextManager[Any]:
        share = self._plan.share(spec.engine)
        share = replace(share, count=min(share.count, most))
        work = ShardScorer(spec, self._data.store)
        environment = scorer_environment(spec.engine, bool(spec.gpus), spec.threads)
        return scorer_pool(work, share, environment, self._plan.config, spec.engine == "vllm" or bool(spec.gpus))

    def _plain_scores(self, slots: Array) -> Array:
        """Of a few sequences, which would not repay compiling."""
        with self._pool(replace(self._plan.scorer("torch"), unshared=True, compile=False), 1) as score:
            [(_, scored)] = score([slots])
        return scored.sums()

    def _compare(self, slots: Array, logps: Array, expected: Array, whose: str) -> None:
        if gap := disagreement(logps, expected, slots["scored"], self._plan.footprint.precision):
            raise ReferenceMismatch(f"The {whose} reference scores differ from the torch scorer's {gap}.")

    def _fill(self, table: ScoreTable) -> float:
        """Return the seconds that each scorer was busy."""
        # Shards are cut before the cached sequences are taken out, so a rerun batches, and rounds, as an unbroken run.
        whole = _shards(table.slots, self._data.index, SHARD_TOKENS[self._plan.resources.gpu])
        shards = [shard for shard in map(table.missing, whole) if len(shard)]
        sample = shards[0][:SAMPLE]
        expected = self._plain_scores(sample) if self.engine != "torch" and self._plan.torch_fits else None
        # The shard that is checked goes first and alone, so that nothing is cached before the check.
        rounds = [shards] if expected is None else [shards[:1], shards[1:]]
        progress, done, busy = Progress("reference", sum(map(len, shards)), "sequences"), 0, 0.0
        progress.show(0, f"with {self.engine}")
        with self._pool(self._plan.scorer(self.engine), len(shards)) as score:
            for batch in rounds:
                for number, scored in score(batch):
                    shard, sums = batch[number], scored.sums()
                    if expected is not None and not done:
                        self._compare(sample, sums[:SAMPLE], expected, self.engine)
                    self._require_finite(shard, sums)
                    table.add(shard, scored)
                    done += len(shard)
                    busy += scored.seconds
                    progress.show(done)
        return busy / min(len(shards), self._plan.share(self.engine).count)

    def _require_finite(self, shard: Array, sums: Array) -> None:
        for row in shard["prompt_row"][~np.isfinite(sums)]:
            raise RunError(f"The reference model gives a score that is not finite for {self._data.place(row)}.")
