"""Saves the trained model as a folder that `from_pretrained` loads."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.utils import cached_file

from raykto.workers.model.loading.merging import merged_model
from raykto.workers.storage import Location
from raykto.workers.training.job import Job
from raykto.workers.training.patience import however_long
from raykto.workers.training.policy import Policy

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def _whole_weights(policy: Policy) -> dict[str, Tensor]:
    """On the first worker's host. Tied weights stay one tensor."""
    policy.reshard()
    if policy.adapter:
        tensors = {name: each for name, each in policy.adapter.named_parameters() if each.requires_grad}
    else:
        tensors = policy.logprobs.model.state_dict(keep_vars=True)
    whole: dict[int, Any] = {}
    for tensor in tensors.values():
        if id(tensor) not in whole:
            full = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
            whole[id(tensor)] = full.detach().cpu() if policy.rank == 0 else None
    return {name: whole[id(tensor)] for name, tensor in tensors.items()}


def _save_weights(policy: Policy, job: Job, weights: dict[str, Tensor], folder: Path) -> None:
    if not policy.adapter:
        policy.logprobs.model.save_pretrained(folder, state_dict=weights)
        return
    with tempfile.TemporaryDirectory() as scratch:
        target = scratch if job.config.lora.merge else str(folder)
        policy.adapter.save_pretrained(target, state_dict=weights, save_embedding_layers=False)
        if job.config.lora.merge:
            merged_model(replace(job.model, adapter=scratch, adapter_revision=None), policy.device).save_pretrained(
                folder
            )


def _save(policy: Policy, job: Job, weights: dict[str, Tensor], folder: Path, tokenizer: Any) -> None:
    _save_weights(policy, job, weights, folder)
    tokenizer.save_pretrained(folder)
    for name in _PROCESSOR_FILES if hasattr(policy.logprobs.model.config, "vision_config") else ():
        optional = {"_raise_exceptions_for_missing_entries": False}
        if source := cached_file(job.model.name, name, revision=job.model.revision, **optional):
            shutil.copyfile(source, folder / name)


def export(policy: Policy, job: Job, target: Location, tokenizer: Any) -> None:
    weights = _whole_weights(policy)
    with however_long():
        if policy.rank == 0:
            with target.writing() as folder:
                _save(policy, job, weights, folder, tokenizer)
                job.require_lease()
