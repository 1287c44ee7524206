"""Grouped products ignore autocast, so experts would run at the precision of their master weights."""

from typing import Any

import torch
from torch import nn

from raykto.workers.model.loading.weights import language_model
from raykto.workers.model.transforms.base import Forward, Settings, Wrappers


def _with_bf16_weights(module: nn.Module, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    masters = dict(module._parameters)
    for name, master in masters.items():
        module._parameters[name] = None if master is None else master.bfloat16()  # type: ignore[assignment]
    try:
        return forward(*args, **kwargs)
    finally:
        module._parameters.update(masters)


def _has_master_weights(module: nn.Module) -> bool:
    return any(each.dtype == torch.float32 and each.ndim > 1 for each in module.parameters(recurse=False))


def experts_in_bf16(model: Any, settings: Settings) -> Wrappers:
    if settings.precision == "bf16":
        for module in language_model(model).modules():
            if type(module).__name__.endswith("Experts") and _has_master_weights(module):
                yield module, _with_bf16_weights
