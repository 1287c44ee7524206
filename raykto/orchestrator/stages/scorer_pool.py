"""A pool of scoring actors. When it closes, its CPUs and GPUs are free, child processes included."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from raykto.orchestrator.environments import collect_seldom, worker_environment
from raykto.orchestrator.resources import Share, reserved
from raykto.workers.config import Config
from raykto.workers.errors import RunError, UsageError
from raykto.workers.plan import load_sequences
from raykto.workers.records import Array
from raykto.workers.reference.scorer import Scorer, ScorerSpec, load_scorer
from raykto.workers.token_store import TokenStore


class ScoringActor:
    def __init__(self, spec: ScorerSpec, store: TokenStore) -> None:
        collect_seldom()
        self._spec, self._store = spec, store

    @cached_property
    def _scorer(self) -> Scorer:
        return load_scorer(self._spec)  # not in the constructor, whose errors Ray reports as a dead actor

    def score(self, slots: Array) -> tuple[Array, float]:
        scorer, started = self._scorer, time.perf_counter()
        return scorer.score(load_sequences(self._store, slots)), time.perf_counter() - started

    def release(self) -> None:
        """Killing an actor is asynchronous, and vLLM's engine processes would outlive it with their GPU memory."""
        import psutil

        children = psutil.Process().children(recursive=True)
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=30)
        if self._spec.gpus and self._spec.engine == "torch" and vars(self).pop("_scorer", None):
            import torch

            gc.collect()
            torch.cuda.empty_cache()


class ScorerPool:
    def __init__(self, actors: list[Any]) -> None:
        self._actors = actors
        self.busy_seconds = 0.0  # per actor, without starting it and loading its model

    def score(self, shards: list[Array]) -> Iterator[tuple[Array, Array]]:
        """Yield each shard with its log-probs, as they finish."""
        import ray

        waiting, idle = shards[::-1], list(self._actors)
        running: dict[Any, tuple[Any, Array]] = {}
        while waiting or running:
            while waiting and idle:
                actor, shard = idle.pop(), waiting.pop()
                running[actor.score.remote(shard)] = actor, shard
            [done], _ = ray.wait(list(running))
            actor, shard = running.pop(done)
            idle.append(actor)
            try:
                logps, seconds = ray.get(done)
            except ray.exceptions.RayTaskError as error:
                raise error.cause if isinstance(error.cause, UsageError | RunError) else error from None
            self.busy_seconds += seconds / len(self._actors)
            yield shard, logps


@contextmanager
def scorer_pool(spec: ScorerSpec, store: TokenStore, share: Share, config: Config) -> Iterator[ScorerPool]:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    environment = worker_environment(bool(share.gpus), spec.threads)
    if spec.engine == "vllm":
        environment = {"env_vars": {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}}
    retries = {"max_restarts": config.max_failures, "max_task_retries": config.max_failures}
    remote: Any = ray.remote(num_cpus=share.cpus, num_gpus=share.gpus, runtime_env=environment, **retries)(ScoringActor)
    with reserved(share, config.resource_timeout) as group:
        strategies = (PlacementGroupSchedulingStrategy(group, bundle) for bundle in range(share.count))
        actors = [remote.options(scheduling_strategy=strategy).remote(spec, store) for strategy in strategies]
        try:
            yield ScorerPool(actors)
        finally:
            if spec.engine == "vllm" or share.gpus:
                ray.wait([actor.release.remote() for actor in actors], num_returns=len(actors), timeout=60)
            for actor in actors:
                ray.kill(actor)
