"""A process that computes, and the way to its device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raykto.workers.model.loading.spec import Precision
from raykto.workers.records import Array

# Code is compiled with gradients and without, with a past and without, and for each kind of layer.
MOST_GRAPHS = 64


def set_up(threads: int) -> None:
    from transformers.utils import logging

    torch.set_num_threads(threads)
    logging.disable_progress_bar()


def frozen_dtype(precision: Precision) -> torch.dtype:
    return torch.bfloat16 if precision == "bf16" else torch.float32


def to_device(array: Array, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """The host does not wait for a copy from pinned memory."""
    tensor = torch.tensor(array, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def varying(tensor: Tensor, *dimensions: int) -> Tensor:
    """Tell the compiler that these sizes change from batch to batch, so that it compiles once."""
    for dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    return tensor


def compile_whole(function: Callable[..., Any]) -> Callable[..., Any]:
    """As one graph, whose only variable sizes are those marked `varying`."""
    # That fusion would compile again each time that the token count passes one of its thresholds.
    compiled = torch.compile(function, fullgraph=True, options={"triton.mix_order_reduction": False})

    def call(*args: Any, **kwargs: Any) -> Any:
        # DDP would cut the graph at its buckets, which the edges of a layer already serve.
        with torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS, optimize_ddp=False):
            return compiled(*args, **kwargs)

    return call
