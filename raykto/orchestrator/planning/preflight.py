"""Checks, before any work, that the resources can be had and that every node sees the storage and the model."""

import importlib.util
import uuid
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from raykto.orchestrator.cluster.placement import Node, call_on_gpus, call_on_nodes, live_nodes, reserved, this_node
from raykto.orchestrator.planning.inputs import Inputs
from raykto.orchestrator.planning.models import Snapshot
from raykto.orchestrator.planning.resources import Device, Resources
from raykto.workers.errors import UsageError
from raykto.workers.storage import Location

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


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


def _free_memory() -> float:
    """psutil sees the host's memory, and not a container's limit."""
    memory = psutil.virtual_memory()
    limits = [file.read_text().strip() for file in _CGROUP_LIMITS if file.exists()]
    total = min([memory.total, *(int(limit) for limit in limits if limit.isdigit())])
    return min(memory.available, 0.85 * total)


def _look(markers: dict[str, Location], models: list[tuple[Snapshot, dict[str, int]]]) -> tuple[list[str], float]:
    """What this node cannot see, and its free memory."""
    unseen = [f"the model {snapshot.name}" for snapshot, listing in models if not _sees_model(snapshot, listing)]
    for name, marker in markers.items():
        try:
            marker.write(marker.read())
        except OSError:
            unseen.append(name)
    return unseen, _free_memory()


def _has_vllm() -> bool:
    return importlib.util.find_spec("vllm") is not None


def _look_at_gpu() -> Device | None:
    import torch

    if not torch.cuda.is_available():
        return None
    gpu = torch.cuda.get_device_properties(0)
    return Device(gpu.total_memory, gpu.major >= 8, _has_vllm())


def _gpu_device(group: Any) -> Device:
    seen = call_on_gpus(group, _look_at_gpu)
    if not all(seen):
        raise UsageError(
            "Ray sees a GPU that torch cannot use. Install torch for CUDA, or set CUDA_VISIBLE_DEVICES=''."
        )
    return Device(*(min(getattr(each, name) for each in seen) for name in ("memory", "bf16", "vllm")))


def _look_from_every_node(inputs: Inputs, nodes: tuple[Node, ...]) -> float:
    """Return the least free memory of a node that can compute."""
    places = {"--cache": inputs.cache.root} | ({} if inputs.request.config.dry_run else {"--output": inputs.output})
    markers = {f"{option} {place}": place / f".seen-{uuid.uuid4().hex}" for option, place in places.items()}
    snapshots = {part for model in (inputs.model, inputs.reference) for part in (model.base, model.adapter) if part}
    models = [(snapshot, _listing(str(snapshot.folder))) for snapshot in snapshots]
    computing = [node for node in nodes if node.cpus or node.gpus]
    others = [node for node in computing if node.id != this_node()]
    try:
        for marker in markers.values():
            marker.write(b"raykto")
        answers = call_on_nodes(others, partial(_look, markers, models))
    finally:
        for marker in markers.values():
            marker.delete()
    for node, (unseen, _) in zip(others, answers, strict=True):
        if unseen:
            raise UsageError(
                f"The node {node.address} cannot reach {' or '.join(unseen)}. Use a folder that all nodes share, an "
                "s3:// URI for storage, or a Hub id for the model."
            )
    here = [_free_memory()] if len(others) < len(computing) else []
    return min([*here, *(free for _, free in answers)])


def preflight(inputs: Inputs) -> Resources:
    config, resources = inputs.request.config, Resources(live_nodes())
    trainers = resources.trainers(config)
    reserves = resources.gpu or not config.dry_run
    with reserved(trainers, config.resource_timeout) if reserves else nullcontext() as group:
        memory = _look_from_every_node(inputs, resources.nodes)
        return Resources(resources.nodes, _gpu_device(group) if resources.gpu else Device(memory, vllm=_has_vllm()))
