"""Lets workers wait out work that only the first one does."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist


@contextmanager
def however_long() -> Iterator[None]:
    """All leave together. Moving a large model's weights can outlast the default group's timeout."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield
        return
    group = dist.new_group(timeout=timedelta(days=1))
    dist.barrier(group)  # NCCL connects at first use
    yield
    dist.barrier(group)
    dist.destroy_process_group(group)
