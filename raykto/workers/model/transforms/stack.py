"""The one place that replaces a module's `forward`. Each transform wraps those before it, so none erases another."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from raykto.workers.model.transforms import checkpointing, compilation, fusion, last_layer, precision
from raykto.workers.model.transforms.base import Forward, Settings, Wrappers

TRANSFORMS: tuple[Callable[[Any, Settings], Wrappers], ...] = (
    fusion.cpu_linears,  # kernels stand in for a module's own code, so they come first
    fusion.cpu_norms_and_mlps,
    precision.experts_in_bf16,
    last_layer.scored_rows_only,
    compilation.modules,
    compilation.layers,
    checkpointing.layers,  # outside compilation, so a replay runs the same compiled code
)


class Stack:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._originals: dict[nn.Module, Forward | None] = {}  # None where the class's own was in use

    def apply(self, settings: Settings) -> None:
        """In place of the settings that were applied before."""
        for module, original in self._originals.items():
            del module.forward
            if original:
                module.forward = original
        self._originals = {}
        for transform in TRANSFORMS:
            for module, wrapper in transform(self._model, settings):
                self._originals.setdefault(module, vars(module).get("forward"))
                module.forward = partial(wrapper, module, module.forward)
