"""Folds an adapter into its base model."""

from typing import Any

import torch

from raykto.workers.model.loading.adapters import trained_adapter
from raykto.workers.model.loading.spec import ModelSpec
from raykto.workers.model.loading.weights import load_weights


def merged_model(spec: ModelSpec, device: torch.device | None = None) -> Any:
    """In fp32, since bf16 would round small updates away. A QLoRA adapter joins the weights that it was trained on."""
    base = load_weights(spec, torch.float32, device if device and spec.quantize else torch.device("cpu"))
    if spec.quantize:
        base = base.dequantize().float().cpu()
    return trained_adapter(base, spec, trainable=False).merge_and_unload()
