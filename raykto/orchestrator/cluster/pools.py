"""Pools of actors. When one closes, its CPUs and GPUs are free, child processes included."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from raykto.orchestrator.cluster import processes
from raykto.orchestrator.cluster.environments import RuntimeEnv, collect_seldom, tokenizer_environment
from raykto.orchestrator.cluster.placement import Share, in_bundles, reserved
from raykto.workers.config import Config
from raykto.workers.errors import RunError, UsageError

Work = Callable[[Any], Any]
"""Is sent to each actor, and called there with one item at a time. It may keep what it loads."""


class PoolFailure(Exception):
    """An actor failed, or its node died."""


class _Mapper:
    def __init__(self, work: Work) -> None:
        collect_seldom()
        self._work = work

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        try:
            result = self._work(pickle.loads(batch["item"][0]))
        except (UsageError, RunError) as error:  # as a value, since Ray Data would wrap it in a traceback
            result = error
        return {"result": np.array([pickle.dumps(result)], object)}


def map_on_cpus(work: Work, items: list[Any], actors: int) -> Iterator[Any]:
    """With Ray Data, in order. The items only say what to do, so no read task competes with the actors for a CPU."""
    import ray.data

    dataset = ray.data.from_items([pickle.dumps(item) for item in items], override_num_blocks=len(items))
    dataset.context.execution_options.preserve_order = True
    results = dataset.map_batches(
        _Mapper,
        fn_constructor_args=(work,),
        batch_size=1,
        compute=ray.data.ActorPoolStrategy(size=actors, max_tasks_in_flight_per_actor=2),
        num_cpus=1,
        max_restarts=0,  # the caller runs a new pool instead, on what is still missing
        max_task_retries=0,
        runtime_env=tokenizer_environment(),
    )
    try:
        for row in results.iter_rows():
            result = pickle.loads(row["result"])
            if isinstance(result, Exception):
                raise result
            yield result
    except ray.exceptions.RayError as error:
        raise PoolFailure(f"{type(error).__name__}: {error}") from error


class ScoringActor:
    def __init__(self, work: Any) -> None:
        collect_seldom()
        self._work = work

    def run(self, number: int, item: Any) -> tuple[int, Any]:
        return number, self._work(item)

    def release(self) -> None:
        """Killing an actor is asynchronous, and vLLM's engine processes would outlive it with their GPU memory."""
        processes.end(processes.with_descendants(processes.children()), patience=30)
        self._work.release()


@contextmanager
def scorer_pool(
    work: Any, share: Share, environment: RuntimeEnv, config: Config, releases: bool
) -> Iterator[Callable[[list[Any]], Iterator[tuple[int, Any]]]]:
    """Yield a function that maps `work` over items, and gives each result with its item's number as it finishes."""
    import ray

    retries = {"max_restarts": config.max_failures, "max_task_retries": config.max_failures}
    remote: Any = ray.remote(num_cpus=share.cpus, num_gpus=share.gpus, runtime_env=environment, **retries)(ScoringActor)
    with reserved(share, config.resource_timeout) as group:
        actors = [remote.options(scheduling_strategy=strategy).remote(work) for strategy in in_bundles(group)]
        pool = ray.util.ActorPool(actors)

        def map_unordered(items: list[Any]) -> Iterator[tuple[int, Any]]:
            try:
                yield from pool.map_unordered(lambda actor, pair: actor.run.remote(*pair), list(enumerate(items)))
            except ray.exceptions.RayTaskError as error:
                raise error.cause if isinstance(error.cause, UsageError | RunError) else error from None

        try:
            yield map_unordered
        finally:
            if releases:
                ray.wait([actor.release.remote() for actor in actors], num_returns=len(actors), timeout=60)
            for actor in actors:
                ray.kill(actor)
