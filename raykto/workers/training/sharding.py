"""FSDP2. Only the first worker opens the weights; the others receive their shards into a skeleton."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import distribute_tensor

from raykto.workers.model.loading.adapters import adapt
from raykto.workers.model.loading.weights import decoder_layers, load_weights
from raykto.workers.model.logprobs import LogProbs
from raykto.workers.training.job import Job
from raykto.workers.training.patience import however_long


def _stored_tensors(job: Job, model: Any) -> dict[str, torch.Tensor]:
    """In the checkpoint's own dtype, in which they stay memory-mapped."""
    source = load_weights(job.model, "auto", torch.device("cpu"))
    adapt(source, job.model, job.config.lora, job.config.seed)
    model.generation_config = source.generation_config
    return dict(source.named_parameters(remove_duplicate=False)) | dict(source.named_buffers(remove_duplicate=False))


@torch.no_grad()
def shard_and_load(logprobs: LogProbs, job: Job) -> None:
    model, device = logprobs.model, logprobs.device
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    gathered_as = torch.bfloat16 if job.precision == "bf16" else None
    precision = MixedPrecisionPolicy(gathered_as, torch.float32, cast_forward_inputs=False)
    for module in (*decoder_layers(model), logprobs):
        fully_shard(module, mesh=mesh, mp_policy=precision)
    register_fsdp_forward_method(logprobs, "generate")
    logprobs.to_empty(device=device)
    with however_long():
        stored = _stored_tensors(job, model) if dist.get_rank() == 0 else {}

    def whole(name: str, like: torch.Tensor) -> torch.Tensor:
        return (
            stored[name].to(device, like.dtype) if stored else torch.empty(like.shape, dtype=like.dtype, device=device)
        )

    parameter: Any
    for name, parameter in model.named_parameters():
        parameter.copy_(distribute_tensor(whole(name, parameter).detach(), mesh, parameter.placements))
    for name, buffer in model.named_buffers():
        dist.broadcast(buffer.copy_(whole(name, buffer)), src=0)
    settings = [model.generation_config]
    dist.broadcast_object_list(settings, src=0)
    model.generation_config = settings[0]
