"""The model under training, on one device, replicated with DDP, or sharded with FSDP2."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn

from raykto.workers.model import devices
from raykto.workers.model.comparison import choose_path
from raykto.workers.model.loading.adapters import adapt
from raykto.workers.model.loading.weights import freeze_unused, keep_residual_in_fp32, load_weights, skeleton
from raykto.workers.model.logprobs import LogProbs
from raykto.workers.model.router import router_weight
from raykto.workers.training.job import Job


class Policy:
    def __init__(self, job: Job) -> None:
        devices.set_up(job.threads)
        # Looking for unused parameters also stops DDP from rearranging its buckets after the first step, which
        # would change the rounding of a resumed run.
        ddp = DistributedDataParallelKwargs(
            find_unused_parameters=True, broadcast_buffers=False, gradient_as_bucket_view=True
        )
        self._accelerator = Accelerator(cpu=not job.gpu, mixed_precision="no", kwargs_handlers=[ddp])
        torch.set_num_threads(job.threads)  # accelerate has its own idea
        self.device = self._accelerator.device if job.gpu else torch.device("cpu")
        self.rank, self.workers = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.sharded = job.fit.sharded and self.workers > 1
        config = job.config
        adapting = bool(config.lora.rank or job.model.adapter)
        dtype = devices.frozen_dtype(job.precision) if adapting else torch.float32
        model = skeleton(job.model, dtype) if self.sharded else load_weights(job.model, dtype, self.device)
        freeze_unused(model)
        self.adapter = adapt(model, job.model, config.lora, config.seed)
        keep_residual_in_fp32(model)
        balance_weight = router_weight(model.config, config.router_aux_weight)
        self.logprobs = LogProbs(model, job.precision, self.device, balance_weight, job.fit.checkpointing)
        if self.sharded:
            from raykto.workers.training.sharding import shard_and_load

            shard_and_load(self.logprobs, job)
        self.passed_over = choose_path(self.logprobs, config.max_length, config.unshared, config.compile)
        self.module: nn.Module = self.logprobs
        if self.sharded:
            self.reshard()
        elif self.workers > 1:
            self.module = self._accelerator.prepare_model(self.logprobs, device_placement=False)
            assert isinstance(self.module, nn.parallel.DistributedDataParallel), "accelerate saw no process group"

    def reshard(self) -> None:
        """FSDP keeps the outermost parameters gathered after a forward pass that has no backward."""
        if self.sharded:
            self.logprobs.reshard()  # type: ignore[operator]

    def trainable(self) -> Iterator[tuple[str, nn.Parameter]]:
        self.reshard()
        return ((name, each) for name, each in self.logprobs.model.named_parameters() if each.requires_grad)

    def accumulating(self, more_to_come: bool) -> AbstractContextManager[Any]:
        """FSDP reduces every micro-batch, or each worker would hold whole gradients."""
        return self.module.no_sync() if more_to_come and self.module is not self.logprobs else nullcontext()  # type: ignore[operator]

    def total(self, tensor: Tensor) -> Tensor:
        if self.workers > 1:
            dist.all_reduce(tensor)
        return tensor

    def largest(self, *numbers: int) -> list[int]:
        tensor = torch.tensor(numbers, dtype=torch.int64, device=self.device if self.workers > 1 else None)
        if self.workers > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def gathered(self, value: Any) -> list[Any]:
        values = [value] * self.workers
        if self.workers > 1:
            dist.all_gather_object(values, value)
        return values
