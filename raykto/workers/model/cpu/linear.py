"""fp32 matrix products through oneDNN. Torch's default, MKL, runs at half that speed on AMD's AVX-512 cores."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


@cache
def has_onednn() -> bool:
    return bool(torch.backends.mkldnn.is_available()) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _suits(x: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling():  # inductor has no lowering for this call
        return False
    exact = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return x.is_cpu and exact and x.numel() >= 16 * x.shape[-1] and has_onednn() and torch.backends.mkldnn.enabled  # type: ignore[return-value]


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, outside autograd."""
    if _suits(x, weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


def weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    """`gradient.T @ x`. oneDNN copies its first operand when that is transposed, so the narrower goes first."""
    if _suits(x, gradient) and x.shape[1] < gradient.shape[1]:
        return product(x.T, gradient.T).T
    return product(gradient.T, x.T)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        rows = gradient.flatten(0, -2)
        return (
            product(gradient, weight.T) if for_x else None,
            weight_gradient(rows, x.flatten(0, -2)) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


def forward(module: nn.Linear, own_forward: Any, x: Tensor) -> Tensor:
    return _Linear.apply(x, module.weight, module.bias) if _suits(x, module.weight) else own_forward(x)


def lay_out_for_scoring(model: Any) -> None:
    """oneDNN reads a transposed weight faster in the forward product, and slower in the backward one."""
    for module in model.modules() if has_onednn() else ():
        if type(module) is nn.Linear and module is not model.get_output_embeddings():
            module.weight.data = module.weight.data.T.contiguous().T
