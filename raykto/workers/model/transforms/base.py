"""What a transform is given, and what it returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from raykto.workers.model.loading.spec import Precision
from raykto.workers.model.path import Path

Forward = Callable[..., Any]
Wrappers = Iterator[tuple[nn.Module, Forward]]
"""Modules, each with a function that is called as `wrapper(module, forward_so_far, *args, **kwargs)`."""


@dataclass(frozen=True)
class Settings:
    path: Path
    precision: Precision
    device: torch.device
    checkpointing: bool
