"""Cheaper forwards for norms and MLPs. The start-up comparison decides whether a model may use them."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from raykto.workers.model.remaking import with_recipe

Fusion = Literal["none", "by hand", "compiled"]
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


def _norm(module: Any, x: Tensor) -> Tensor:
    squares = torch.linalg.vector_norm(x.detach(), dim=-1, keepdim=True).square_()
    inputs = x, module.weight, (squares / x.shape[-1] + module.variance_epsilon).rsqrt_()
    return with_recipe(_RmsNorm.apply(*inputs), _normed, *inputs)


def _mlp(module: Any, x: Tensor) -> Tensor:
    gate, up = module.gate_proj(x), module.up_proj(x)
    if not torch.is_grad_enabled():
        return module.down_proj(nn.functional.silu(gate, inplace=True).mul_(up))
    return module.down_proj(with_recipe(_SwiGlu.apply(gate, up), _gated, gate, up))


def _plain_attributes(module: nn.Module) -> set[str]:
    return {name for name in vars(module) if not name.startswith("_")} - {"training", "forward"}


def _by_hand(module: Any) -> Callable[..., Any] | None:
    """Any setting that these do not know may matter only for inputs that the comparison does not see."""
    settings, children = _plain_attributes(module), dict(module.named_children())
    if settings == {"variance_epsilon"} and not children and set(module._parameters) == {"weight"}:
        return partial(_norm, module)
    sizes_only = settings <= {"config", "hidden_size", "intermediate_size"}
    if sizes_only and children.keys() == _GATED_MLP and "SiLU" in type(module.act_fn).__name__:
        return partial(_mlp, module)
    return None


def compiler(fusion: Fusion) -> Callable[[Any], Any]:
    """Only token-wise code is compiled, with a dynamic token count: no batch shape compiles again."""
    return partial(torch.compile, dynamic=True) if fusion == "compiled" else lambda function: function


def _fusable(model: nn.Module) -> list[nn.Module]:
    named = (module for module in model.modules() if type(module).__name__.endswith(("RMSNorm", "MLP")))
    return [module for module in named if not hasattr(module, "experts")]


def is_all_by_hand(layer: nn.Module) -> bool:
    modules = _fusable(layer)
    return getattr(layer, "mlp", None) in modules and all(map(_by_hand, modules))


def fuse(model: nn.Module, fusion: Fusion) -> None:
    for module in _fusable(model):
        by_hand = _by_hand(module) if fusion == "by hand" else None
        module.forward = by_hand or partial(compiler(fusion)(type(module).forward), module)
