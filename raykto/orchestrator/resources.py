"""What the cluster has or can grow to, and how workers divide it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from raykto.orchestrator.logs import log
from raykto.workers.config import Config
from raykto.workers.errors import UsageError
from raykto.workers.model.loading.spec import Precision

MOST_CPUS_PER_GPU = 8
UNLIMITED = 10**6


@dataclass(frozen=True)
class Nodes:
    cpus: int
    gpus: int
    count: int = 1


@dataclass(frozen=True)
class Device:
    """The smallest of what the nodes report."""

    memory: float = 0.0  # of one GPU, or free on one CPU node
    bf16: bool = False
    vllm: bool = False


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


@dataclass(frozen=True)
class Resources:
    live: tuple[Nodes, ...]
    possible: tuple[Nodes, ...]  # with all that an autoscaler may add
    device: Device = Device()

    @classmethod
    def of_cluster(cls) -> "Resources":
        import ray
        from ray._private.state import state

        amounts = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        live = tuple(Nodes(int(each.get("CPU", 0)), int(each.get("GPU", 0))) for each in amounts)
        scaling = state.get_cluster_config()
        possible = tuple(
            Nodes(
                int(group.resources.get("CPU", 0)),
                int(group.resources.get("GPU", 0)),
                group.max_count % (UNLIMITED + 1),
            )
            for group in (scaling.node_group_configs if scaling else ())
            if group.max_count
        )
        return cls(live, possible or live)

    @property
    def gpu(self) -> bool:
        return any(nodes.gpus for nodes in self.possible)

    @property
    def cpus(self) -> int:
        return max(1, sum(nodes.cpus for nodes in self.live))

    def _holds(self, pool: tuple[Nodes, ...], size: int) -> int:
        return sum((nodes.gpus if self.gpu else nodes.cpus) // size * nodes.count for nodes in pool)

    def devices(self, size: int = 1) -> int:
        """How many workers of `size` GPUs, or CPUs, are there now; or would be on one new node."""
        return self._holds(self.live, size) or max(self._holds((Nodes(n.cpus, n.gpus),), size) for n in self.possible)

    def precision(self, config: Config) -> Precision:
        if config.precision == "bf16" and self.gpu and not self.device.bf16:
            raise UsageError("These GPUs have no bf16. Give --precision fp32.")
        return ("bf16" if self.device.bf16 else "fp32") if config.precision == "auto" else config.precision

    def share(self, count: int, gpus: int = 1, option: str = "--workers") -> Share:
        """A CPU worker gets as many cores as the count allows."""
        size = gpus if self.gpu else 1
        if count > (most := self._holds(self.possible, size)):
            each = f"{size} GPU{'s on one node' if size > 1 else ''}" if self.gpu else "a CPU"
            raise UsageError(f"{option} asks for {count}, and this cluster can hold at most {most} with {each} each.")
        pool = self.live if self._holds(self.live, size) >= count else self.possible
        if self.gpu:
            cpus = min(nodes.cpus // nodes.gpus for nodes in pool if nodes.gpus)
            return Share(count, gpus * min(cpus, MOST_CPUS_PER_GPU), gpus, self.device.memory)
        largest = max(nodes.cpus for nodes in pool)
        cpus = next(cpus for cpus in range(largest, 0, -1) if self._holds(pool, cpus) >= count)
        return Share(count, cpus, 0, self.device.memory / min(count, largest // cpus))

    def trainers(self, config: Config, side_by_side: int = 1) -> Share:
        default = min(config.batch_size, max(1, self.devices() // side_by_side)) if self.gpu else 1
        workers = config.workers or default
        share = self.share(workers * side_by_side)
        return Share(workers, share.cpus, share.gpus, share.memory)

    def scorers(self, config: Config, gpus: int) -> Share:
        default = self.devices(gpus) if self.gpu else sum(nodes.cpus > 0 for nodes in self.live)
        return self.share(config.reference.replicas or max(1, default), gpus, "The reference pool")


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
