"""Activation checkpointing. transformers' own switch works only in training mode, with dropout on."""

from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from raykto.workers.model.loading.weights import decoder_layers
from raykto.workers.model.transforms.base import Forward, Settings, Wrappers


def _recomputed(layer: nn.Module, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def layers(model: Any, settings: Settings) -> Wrappers:
    if settings.checkpointing:
        yield from ((layer, _recomputed) for layer in decoder_layers(model))
