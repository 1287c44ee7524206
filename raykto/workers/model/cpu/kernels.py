"""RMSNorm and the gated MLP with hand-written backward passes, which keep less than autograd's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from raykto.workers.model.cpu.recompute import with_recipe
from raykto.workers.model.loading.weights import dense_mlp, norms_and_mlps

_GATED_MLP = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def _normed(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return (x * scale).mul_(weight)


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.silu(gate).mul_(up)


class _RmsNorm(torch.autograd.Function):
    """Keeps its input alone, where autograd keeps the normalised copy too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, scale)
        return _normed(x, weight, scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        both = (gradient * x).flatten(0, -2)
        for_weight = scale.flatten() @ both if ctx.needs_input_grad[1] else None
        along_x = (both @ weight).view_as(scale) * scale.square() / x.shape[-1]
        return (gradient * weight).addcmul_(x, along_x, value=-1).mul_(scale), for_weight, None


class _SwiGlu(torch.autograd.Function):
    """Computes the activation again for backward instead of keeping it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gated(gate, up)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        for_gate = gradient * up
        torch.ops.aten.silu_backward.grad_input(for_gate, gate, grad_input=for_gate)
        return for_gate, _gated(gate, gradient)


def _norm(module: Any, own_forward: Any, x: Tensor) -> Tensor:
    squares = torch.linalg.vector_norm(x.detach(), dim=-1, keepdim=True).square_()
    inputs = x, module.weight, (squares / x.shape[-1] + module.variance_epsilon).rsqrt_()
    return with_recipe(_RmsNorm.apply(*inputs), _normed, *inputs)


def _mlp(module: Any, own_forward: Any, x: Tensor) -> Tensor:
    gate, up = module.gate_proj(x), module.up_proj(x)
    if not torch.is_grad_enabled():
        return module.down_proj(nn.functional.silu(gate, inplace=True).mul_(up))
    return module.down_proj(with_recipe(_SwiGlu.apply(gate, up), _gated, gate, up))


def _plain_attributes(module: nn.Module) -> set[str]:
    return {name for name in vars(module) if not name.startswith("_")} - {"training", "forward"}


def kernel_for(module: Any) -> Callable[..., Any] | None:
    """Any setting that these do not know may matter only for inputs that the comparison does not see."""
    settings, children = _plain_attributes(module), dict(module.named_children())
    if settings == {"variance_epsilon"} and not children and set(module._parameters) == {"weight"}:
        return _norm
    sizes_only = settings <= {"config", "hidden_size", "intermediate_size"}
    if sizes_only and children.keys() == _GATED_MLP and "SiLU" in type(module.act_fn).__name__:
        return _mlp
    return None


def covers(layer: nn.Module) -> bool:
    """Whether these kernels fit all the norms and the MLP of a layer."""
    return dense_mlp(layer) and all(map(kernel_for, norms_and_mlps(layer)))
