"""The cluster's nodes, shares of them, and tasks on particular ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from raykto.orchestrator.logs import log
from raykto.workers.errors import UsageError

T = TypeVar("T")


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int
    id: str = ""
    address: str = ""


@dataclass(frozen=True)
class Share:
    """What each of `count` like workers asks for."""

    count: int
    cpus: int
    gpus: int
    memory: float

    @property
    def bundle(self) -> dict[str, float]:
        return {name: amount for name, amount in (("CPU", self.cpus), ("GPU", self.gpus)) if amount}

    def __str__(self) -> str:
        return f"{self.count} x ({', '.join(f'{amount} {name}' for name, amount in self.bundle.items())})"


def live_nodes() -> tuple[Node, ...]:
    import ray

    def described(node: Any) -> Node:
        cpus, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
        return Node(cpus, gpus, node["NodeID"], node["NodeManagerAddress"])

    return tuple(described(node) for node in ray.nodes() if node["Alive"])


def this_node() -> str:
    import ray

    return str(ray.get_runtime_context().get_node_id())


def on_node(id: str) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(id, soft=False)


def in_bundles(group: Any) -> list[Any]:
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    return [PlacementGroupSchedulingStrategy(group, bundle) for bundle in range(group.bundle_count)]


def call_on_nodes(nodes: list[Node], function: Callable[[], T]) -> list[T]:
    import ray

    task = ray.remote(num_cpus=0)(lambda: function())
    return ray.get([task.options(scheduling_strategy=on_node(node.id)).remote() for node in nodes])


def call_on_gpus(group: Any, function: Callable[[], T]) -> list[T]:
    """Each in a process that then ends, and so frees its GPU."""
    import ray

    task = ray.remote(num_cpus=0, num_gpus=1, max_calls=1)(function)
    return ray.get([task.options(scheduling_strategy=strategy).remote() for strategy in in_bundles(group)])


@contextmanager
def reserved(share: Share, timeout: float) -> Iterator[Any]:
    """A placement group with a bundle per worker. Asking for it is what makes an autoscaler add nodes."""
    import ray

    group = ray.util.placement_group([share.bundle] * share.count)
    try:
        if not group.wait(min(10, timeout)):
            log.info("Waiting up to %.0f s for %s.", timeout, share)
            # In short waits, so that a signal gets through.
            if not any(group.wait(1) for _ in range(int(timeout) - 10)):
                raise UsageError(f"{share} did not become free within --resource_timeout {timeout:.0f} s.")
        yield group
    finally:
        ray.util.remove_placement_group(group)
