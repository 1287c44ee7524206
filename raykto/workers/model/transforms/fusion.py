"""Hand-written CPU kernels in place of a module's own code. The start-up comparison decides whether they fit."""

from typing import Any

from torch import nn

from raykto.workers.model.cpu import kernels, linear
from raykto.workers.model.loading.weights import language_model, norms_and_mlps
from raykto.workers.model.transforms.base import Settings, Wrappers


def cpu_linears(model: Any, settings: Settings) -> Wrappers:
    if settings.device.type == "cpu" and linear.has_onednn() and not settings.path.compiled:
        yield from ((module, linear.forward) for module in model.modules() if type(module) is nn.Linear)


def cpu_norms_and_mlps(model: Any, settings: Settings) -> Wrappers:
    if settings.path.fusion == "cpu kernels":
        for module in norms_and_mlps(language_model(model)):
            if kernel := kernels.kernel_for(module):
                yield module, kernel
