"""Ray Train's workers form torch's process group themselves, through Ray's public API."""

import os
import socket
import tempfile
import uuid
from dataclasses import dataclass
from datetime import timedelta
from urllib.parse import urlsplit

import ray
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, get_device

TIMEOUT = timedelta(minutes=30)


class _NoBackend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs


@dataclass
class OwnProcessGroup(TorchConfig):
    @property
    def backend_cls(self) -> type:
        return _NoBackend


def _rendezvous(on_one_node: bool) -> str:
    """Workers on one machine meet in a file: torch's TCP store listens on every interface, and calls DNS."""
    address = ray.util.get_node_ip_address()
    if on_one_node or address == "127.0.0.1":
        return f"file://{tempfile.gettempdir()}/raykto-{uuid.uuid4().hex}"
    is_ipv6 = ":" in address
    with socket.create_server((address, 0), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET) as probe:
        return f"tcp://{f'[{address}]' if is_ipv6 else address}:{probe.getsockname()[1]}"


def join_process_group(gpu: bool) -> None:
    import torch.distributed as dist

    context = ray.train.get_context()
    rank, workers = context.get_world_rank(), context.get_world_size()
    os.environ.update(  # for accelerate
        RANK=str(rank),
        WORLD_SIZE=str(workers),
        LOCAL_RANK=str(context.get_local_rank()),
        LOCAL_WORLD_SIZE=str(context.get_local_world_size()),
        NODE_RANK=str(context.get_node_rank()),
        ACCELERATE_TORCH_DEVICE=str(get_device()),
    )
    rendezvous = _rendezvous(context.get_local_world_size() == workers) if rank == 0 else ""
    if workers > 1:
        rendezvous = broadcast_from_rank_zero(rendezvous)
    os.environ["MASTER_ADDR"] = urlsplit(rendezvous).hostname or "127.0.0.1"  # accelerate asks for it on several nodes
    dist.init_process_group("nccl" if gpu else "gloo", rendezvous, TIMEOUT, workers, rank)
