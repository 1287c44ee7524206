"""What the cluster holds, and each stage's share of it."""

from dataclasses import dataclass

from raykto.orchestrator.cluster.placement import Node, Share
from raykto.workers.config import Config
from raykto.workers.errors import UsageError
from raykto.workers.model.loading.spec import Precision

MOST_CPUS_PER_GPU = 8


@dataclass(frozen=True)
class Device:
    """The smallest of what the nodes report."""

    memory: float = 0.0  # of one GPU, or free on one CPU node
    bf16: bool = False
    vllm: bool = False


@dataclass(frozen=True)
class Resources:
    nodes: tuple[Node, ...]
    device: Device = Device()

    @property
    def gpu(self) -> bool:
        return any(node.gpus for node in self.nodes)

    @property
    def cpus(self) -> int:
        return max(1, sum(node.cpus for node in self.nodes))

    def devices(self, size: int = 1) -> int:
        """How many workers of `size` GPUs, or CPUs, the nodes hold."""
        return sum((node.gpus if self.gpu else node.cpus) // size for node in self.nodes)

    def precision(self, config: Config) -> Precision:
        if config.precision == "bf16" and self.gpu and not self.device.bf16:
            raise UsageError("These GPUs have no bf16. Give --precision fp32.")
        if config.precision == "auto":
            return "bf16" if self.device.bf16 else "fp32"
        return config.precision

    def share(self, count: int, gpus: int = 1, option: str = "--workers") -> Share:
        """A CPU worker gets as many cores as the count allows."""
        size = gpus if self.gpu else 1
        if count > self.devices(size):
            each = f"{size} GPU{'s on one node' if size > 1 else ''}" if self.gpu else "a CPU"
            raise UsageError(
                f"{option} asks for {count}, and this cluster can hold at most {self.devices(size)} with {each} each."
            )
        if self.gpu:
            cpus = min(node.cpus // node.gpus for node in self.nodes if node.gpus)
            return Share(count, gpus * min(cpus, MOST_CPUS_PER_GPU), gpus, self.device.memory)
        largest = max(node.cpus for node in self.nodes)
        cpus = next(cpus for cpus in range(largest, 0, -1) if self.devices(cpus) >= count)
        return Share(count, cpus, 0, self.device.memory / min(count, largest // cpus))

    def trainers(self, config: Config, side_by_side: int = 1) -> Share:
        default = min(config.batch_size, max(1, self.devices() // side_by_side)) if self.gpu else 1
        workers = config.workers or default
        share = self.share(workers * side_by_side)
        return Share(workers, share.cpus, share.gpus, share.memory)

    def scorers(self, config: Config, gpus: int) -> Share:
        default = self.devices(gpus) if self.gpu else sum(node.cpus > 0 for node in self.nodes)
        return self.share(config.reference.replicas or max(1, default), gpus, "The reference pool")
