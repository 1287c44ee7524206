"""Checks, before any work, that the resources can be had and that every node sees the storage and the model."""

import importlib.util
import uuid
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from raykto.orchestrator.inputs import Inputs
from raykto.orchestrator.models import Snapshot
from raykto.orchestrator.resources import Device, Resources, reserved
from raykto.workers.errors import UsageError
from raykto.workers.storage import Location


def _listing(folder: str) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in Path(folder).glob("*") if path.is_file()}


def _sees_model(snapshot: Snapshot, listing: dict[str, int]) -> bool:
    if snapshot.commit is None:
        return listing.items() <= _listing(snapshot.name).items()
    try:
        Snapshot.find(snapshot.name, snapshot.commit)
    except UsageError:
        return False
    return True


def _look(markers: dict[str, Location], models: list[tuple[Snapshot, dict[str, int]]]) -> tuple[list[str], float]:
    """What this node cannot see, and its free memory."""
    import psutil
    from ray._common.utils import get_system_memory

    unseen = [f"the model {snapshot.name}" for snapshot, listing in models if not _sees_model(snapshot, listing)]
    for name, marker in markers.items():
        try:
            marker.write(marker.read())
        except OSError:
            unseen.append(name)
    return unseen, min(psutil.virtual_memory().available, 0.85 * get_system_memory())  # the latter knows cgroups


def _has_vllm() -> bool:
    return importlib.util.find_spec("vllm") is not None


def _look_at_gpu() -> Device | None:
    import torch

    if not torch.cuda.is_available():
        return None
    gpu = torch.cuda.get_device_properties(0)
    return Device(gpu.total_memory, gpu.major >= 8, _has_vllm())


def _gpu_device(group: Any) -> Device:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    task = ray.remote(num_cpus=0, num_gpus=1, max_calls=1)(_look_at_gpu)
    strategies = (PlacementGroupSchedulingStrategy(group, bundle) for bundle in range(group.bundle_count))
    seen = ray.get([task.options(scheduling_strategy=strategy).remote() for strategy in strategies])
    if not all(seen):
        raise UsageError(
            "Ray sees a GPU that torch cannot use. Install torch for CUDA, or set CUDA_VISIBLE_DEVICES=''."
        )
    return Device(*(min(getattr(each, name) for each in seen) for name in ("memory", "bf16", "vllm")))


def _look_from_every_node(inputs: Inputs, places: dict[str, Location]) -> float:
    """Return the least free memory of a node that can compute."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    markers = {f"{option} {place}": place / f".seen-{uuid.uuid4().hex}" for option, place in places.items()}
    snapshots = {part for model in (inputs.model, inputs.reference) for part in (model.base, model.adapter) if part}
    models = [(snapshot, _listing(str(snapshot.folder))) for snapshot in snapshots]
    here, memory = ray.get_runtime_context().get_node_id(), []
    nodes = [node for node in ray.nodes() if node["Alive"] and {"CPU", "GPU"} & node["Resources"].keys()]
    task = ray.remote(num_cpus=0)(_look)
    try:
        for marker in markers.values():
            marker.write(b"raykto")
        asked = {
            node["NodeID"]: task.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)
            ).remote(markers, models)
            for node in nodes
            if node["NodeID"] != here
        }
        for node in nodes:
            unseen, free = _look({}, []) if node["NodeID"] == here else ray.get(asked[node["NodeID"]])
            memory.append(free)
            if unseen:
                raise UsageError(
                    f"The node {node['NodeManagerAddress']} cannot reach {' or '.join(unseen)}. Use a folder that all "
                    "nodes share, an s3:// URI for storage, or a Hub id for the model."
                )
    finally:
        for marker in markers.values():
            marker.delete()
    return min(memory, default=_look({}, [])[1])


def preflight(inputs: Inputs) -> Resources:
    config, resources = inputs.request.config, Resources.of_cluster()
    trainers = resources.trainers(config)
    places = {"--cache": inputs.cache.root} | ({} if config.dry_run else {"--output": inputs.output})
    with (
        nullcontext() if config.dry_run and not resources.gpu else reserved(trainers, config.resource_timeout) as group
    ):
        memory = _look_from_every_node(inputs, places)
        return replace(
            Resources.of_cluster(), device=_gpu_device(group) if resources.gpu else Device(memory, vllm=_has_vllm())
        )
