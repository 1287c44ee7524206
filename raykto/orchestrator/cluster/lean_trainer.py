"""For a private cluster alone: Ray Train's TorchTrainer, less two helper actors. This reaches into its internals."""

from typing import Any

from ray.train.torch import TorchTrainer
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.callback import WorkerGroupCallback


class _NoDatasets(WorkerGroupCallback):
    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}


class LeanTrainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Leave out two helper actors that take seconds to start. Workers read the cache themselves, and the
        placement group ends with the job; its cleaner waits 12 s for a dashboard that a private cluster lacks."""
        unwanted = DatasetsCallback | PlacementGroupCleanerCallback
        return [
            *(each for each in super()._create_default_callbacks() if not isinstance(each, unwanted)),
            _NoDatasets(),
        ]
