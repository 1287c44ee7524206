"""Ray Train's TorchTrainer, with two changes that reach into its internals. They are why Ray's range is narrow."""

import tempfile
import uuid
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch.config import _set_torch_distributed_env_vars, _setup_torch_process_group, _TorchBackend
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.callback import WorkerGroupCallback


class _Backend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        """Workers on one machine meet in a file: torch's TCP store listens on every interface, and calls DNS."""
        places = [worker.metadata for worker in worker_group.get_workers()]
        if len({"here" if place.node_ip == "127.0.0.1" else place.node_id for place in places}) > 1:
            return super().on_start(worker_group, backend_config)
        meeting = f"file://{worker_group.execute_single(0, tempfile.gettempdir)}/raykto-{uuid.uuid4().hex}"
        backend = "nccl" if worker_group.get_resources_per_worker().get("GPU") else "gloo"
        worker_group.execute(_set_torch_distributed_env_vars)
        group = {
            "backend": backend,
            "world_size": len(places),
            "init_method": meeting,
            "timeout_s": backend_config.timeout_s,
        }
        join = worker_group.execute_single_async
        ray.get([join(rank, _setup_torch_process_group, world_rank=rank, **group) for rank in range(len(places))])
        return None


@dataclass
class _Config(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _Backend


class _NoDatasets(WorkerGroupCallback):
    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}


class LeanTrainer(TorchTrainer):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, torch_config=_Config(), **options)

    def _create_default_callbacks(self) -> list[Any]:
        """Leave out two helper actors that take seconds to start. Workers read the cache themselves, and the
        placement group ends with the job; its cleaner waits 12 s for a dashboard that a private cluster lacks."""
        unwanted = DatasetsCallback | PlacementGroupCleanerCallback
        return [
            *(each for each in super()._create_default_callbacks() if not isinstance(each, unwanted)),
            _NoDatasets(),
        ]
