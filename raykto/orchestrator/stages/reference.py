"""Gives every sequence that the run needs its reference log-prob: from the cache, or else from a scorer pool."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from raykto.orchestrator.cache import key_of
from raykto.orchestrator.data import Data
from raykto.orchestrator.inputs import Inputs
from raykto.orchestrator.logs import Progress, log
from raykto.orchestrator.resources import Resources, Share
from raykto.orchestrator.stages.scorer_pool import ScorerPool, scorer_pool
from raykto.workers.errors import ReferenceMismatch, RunError, UsageError
from raykto.workers.model.sizing.memory import GB, USABLE, Footprint
from raykto.workers.plan import Plan, score_keys
from raykto.workers.records import CONVERSATIONS, SCORES, Array
from raykto.workers.reference.scorer import Engine, ScorerSpec, disagreement

SHARD_TOKENS = {False: 16384, True: 262144}  # by whether on a GPU: under a minute of work each
SAMPLE = 8


@dataclass(frozen=True)
class Scored:
    data: Data
    engine: Engine
    identity: str
    new_sequences: int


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


class Reference:
    def __init__(self, inputs: Inputs, data: Data, used: Array, resources: Resources, footprint: Footprint) -> None:
        self._inputs, self._config, self._data = inputs, inputs.request.config, data
        self._resources, self._footprint = resources, footprint
        slots = np.concatenate(
            [data.train.slots[used].ravel(), *([data.held_out.slots.ravel()] if data.held_out else [])]
        )
        self.wanted = slots[np.unique(score_keys(slots), return_index=True)[1]]
        self.engines, self.busy_seconds = self._engines(), 0.0

    def _vllm_obstacle(self) -> str | None:
        model, switch = self._inputs.reference.spec, self._footprint.shape.rotary_switch
        if model.quantize:
            return "vLLM would not score with the policy's 4-bit weights"
        if model.adapter and self._footprint.precision == "bf16":
            return "vLLM would merge the adapter into bf16 weights, which rounds most of it away"
        if switch is not None and self._config.max_length >= switch:
            return f"With --max_length above {switch - 1}, vLLM would give short sequences the long rotary frequencies"
        return None if self._resources.device.vllm else "vLLM is not installed on the cluster (raykto[vllm])"

    def _engines(self) -> list[Engine]:
        """In the order to try them."""
        asked, obstacle = self._config.reference.engine, self._vllm_obstacle()
        if asked == "vllm" and obstacle:
            raise UsageError(f"{obstacle}. Give --reference.engine torch.")
        engines: list[Engine] = [asked] if asked != "auto" else ["torch"]
        if asked == "auto" and self._resources.gpu and not obstacle:
            engines = ["vllm", "torch"] if self._torch_fits() else ["vllm"]
        if engines == ["torch"] and not self._torch_fits():
            raise UsageError(
                f"The torch scorer needs about {self.memory() / GB:.0f} GB on one device, and has "
                f"{self.share('torch').memory / GB:.0f} GB. Use --lora.quantize, or --reference.engine vllm, which "
                f"spreads a model over GPUs.{f' {obstacle}.' if obstacle else ''}"
            )
        return engines

    def memory(self) -> float:
        return self._footprint.scoring(self._config.max_length)

    def _torch_fits(self) -> bool:
        return self.memory() <= USABLE * self.share("torch").memory

    def share(self, engine: Engine) -> Share:
        gpus = self._config.reference.tensor_parallel if engine == "vllm" else 1
        if gpus is None:  # weights take at most 70% of a GPU; the rest is for logits and keys
            needed = self._footprint.frozen_weights() / (0.7 * self._resources.device.memory)
            gpus = 1 << max(0, int(np.ceil(np.log2(needed)))) if self._resources.gpu else 1
        return self._resources.scorers(self._config, gpus)

    def identity(self, engine: Engine) -> str:
        return key_of(self._inputs.reference.digest, self._footprint.precision, engine)

    def _cached(self, engine: Engine) -> Array:
        """The log-prob of each wanted sequence, or NaN."""
        keys, logps = score_keys(self.wanted), np.full(len(self.wanted), np.nan)
        for entry in self._inputs.cache.everything(f"scores/{self.identity(engine)}"):
            table = entry.table()
            theirs = np.frombuffer(table["key"].chunk(0).buffers()[1], "S16", len(table))
            at = np.minimum(keys.searchsorted(theirs), len(keys) - 1)
            logps[at[keys[at] == theirs]] = table["logp"].to_numpy()[keys[at] == theirs]
        return logps

    def missing(self, engine: Engine) -> Array:
        return self.wanted[np.isnan(self._cached(engine))]

    def reject(self, engine: Engine, error: Exception) -> None:
        """Pass on to the next engine, or raise where there is none. Disagreement is remembered for later runs."""
        if self.engines[-1] == engine:
            if isinstance(error, ReferenceMismatch):
                folder = self._inputs.cache.root / "scores" / self.identity(engine)
                other = "" if engine == "torch" else ", or give --reference.engine torch"
                raise ReferenceMismatch(f"{error} Delete {folder} to score again{other}.") from None
            raise error
        log.warning(
            "%s cannot be used, so the torch scorer takes over: %s", engine, str(error).strip().splitlines()[-1]
        )
        if isinstance(error, ReferenceMismatch):
            self._inputs.cache.put("rejected", self.identity(engine), pa.table({}), {"reason": str(error)})
        self.engines.remove(engine)

    def score(self, pinned: Engine | None = None) -> Scored:
        """A run that has trained on one engine's scores is `pinned` to it."""
        if pinned and pinned not in self.engines:
            raise UsageError(f"This run has trained on {pinned}'s scores. Keep that engine, or give another --output.")
        self.engines = [pinned] if pinned else self.engines
        if len(self.engines) > 1 and self._inputs.cache.get("rejected", self.identity(self.engines[0])):
            del self.engines[0]
        while True:
            engine = self.engines[0]
            try:
                return self._score_with(engine)
            except Exception as error:  # vLLM has many ways not to support a model
                self.reject(engine, error)

    def _score_with(self, engine: Engine) -> Scored:
        keys, logps = score_keys(self.wanted), self._cached(engine)
        # Shards are cut before the cached sequences are taken out, so a rerun batches, and rounds, as an unbroken run.
        shards = [
            shard[np.isnan(logps[keys.searchsorted(score_keys(shard))])]
            for shard in _shards(self.wanted, self._data.index, SHARD_TOKENS[self._resources.gpu])
        ]
        if shards := [shard for shard in shards if len(shard)]:
            self._score_shards(engine, shards, logps)
        elif self._config.reference.model and self._torch_fits():  # training cannot check these
            self._compare(self.wanted[:SAMPLE], logps[:SAMPLE], self._torch_scores(self.wanted[:SAMPLE]), "cached")

        def scored(plan: Plan) -> Plan:
            at = np.minimum(keys.searchsorted(score_keys(plan.slots)), len(keys) - 1)
            return plan.with_reference(np.where(keys[at] == score_keys(plan.slots), logps[at], np.nan))

        data = self._data
        data = replace(data, train=scored(data.train), held_out=scored(data.held_out) if data.held_out else None)
        return Scored(data, engine, self.identity(engine), sum(map(len, shards)))

    def _pool(self, engine: Engine, most: int, **changes: Any) -> AbstractContextManager[ScorerPool]:
        share, config = self.share(engine), self._config
        spec = ScorerSpec(
            engine,
            self._inputs.reference.spec,
            self._footprint.precision,
            config.max_length,
            threads=max(1, share.cpus),
            gpus=share.gpus,
            unshared=config.unshared,
            compile=config.compile,
        )
        share = replace(share, count=min(share.count, most))
        return scorer_pool(replace(spec, **changes), self._data.store, share, config)

    def _torch_scores(self, slots: Array) -> Array:
        """Of a few sequences, which would not repay compiling."""
        with self._pool("torch", 1, unshared=True, compile=False) as pool:
            return next(pool.score([slots]))[1]

    def _compare(self, slots: Array, logps: Array, expected: Array, whose: str) -> None:
        if gap := disagreement(logps, expected, slots["scored"], self._footprint.precision):
            raise ReferenceMismatch(f"The {whose} reference scores differ from the torch scorer's {gap}.")

    def _score_shards(self, engine: Engine, shards: list[Array], logps: Array) -> None:
        sample = shards[0][:SAMPLE]
        expected = self._torch_scores(sample) if engine != "torch" and self._torch_fits() else None
        progress, done = Progress("reference", sum(map(len, shards)), "sequences"), 0
        progress.show(0, f"with {engine}")
        keys = score_keys(self.wanted)
        with self._pool(engine, len(shards)) as pool:
            first = [] if expected is None else list(pool.score(shards[:1]))
            if expected is not None:
                self._compare(sample, first[0][1][:SAMPLE], expected, engine)
            for shard, scores in chain(first, pool.score(shards[len(first) :])):
                if not np.isfinite(scores).all():
                    place = self._data.place(shard["prompt_row"][~np.isfinite(scores)][0])
                    raise RunError(f"The reference model gives a score that is not finite for {place}.")
                column = pa.Array.from_buffers(
                    pa.binary(16), len(shard), [None, pa.py_buffer(score_keys(shard).tobytes())]
                )
                self._inputs.cache.put_by_content(
                    f"scores/{self.identity(engine)}", pa.table([column, scores], schema=SCORES)
                )
                logps[keys.searchsorted(score_keys(shard))] = scores
                progress.show(done := done + len(shard))
            self.busy_seconds += pool.busy_seconds
