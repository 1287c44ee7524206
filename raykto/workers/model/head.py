"""Log-probs of target tokens from hidden states, one block of the vocabulary at a time. No logits are kept."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raykto.workers.model.cpu.linear import product, weight_gradient

BLOCK_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 27}


def _shaped(raw: Tensor, scale: float, cap: float | None) -> Tensor:
    logits = raw.float() if scale == 1 else raw.float() * scale
    return logits if cap is None else cap * (logits / cap).tanh()


def _within(targets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    return targets.clamp(0, width - 1)[:, None], (targets >= 0) & (targets < width)


def _block_forward(raw: Tensor, targets: Tensor, scale: float, cap: float | None) -> tuple[Tensor, Tensor]:
    logits = _shaped(raw, scale, cap)
    columns, inside = _within(targets, logits.shape[1])
    return logits.logsumexp(1), logits.gather(1, columns)[:, 0] * inside


def _block_backward(
    raw: Tensor, targets: Tensor, totals: Tensor, gradient: Tensor, scale: float, cap: float | None
) -> Tensor:
    logits, gradient = _shaped(raw, scale, cap), gradient * scale
    columns, inside = _within(targets, logits.shape[1])
    result = (logits - totals[:, None]).exp_().mul_(-gradient[:, None])
    result.scatter_add_(1, columns, (gradient * inside)[:, None])
    return (result if cap is None else result.mul_(1 - (logits / cap).square())).to(raw.dtype)


class Head:
    """The model's logits are `cap * tanh(scale * linear / cap)`."""

    def __init__(self, scale: float, cap: float | None, compile: Callable[[Any], Any]) -> None:
        self.scale, self.cap = scale, cap
        self.block_forward, self.block_backward = compile(_block_forward), compile(_block_backward)

    def __call__(self, hidden: Tensor, linear: Any, targets: Tensor) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else linear.weight.dtype
        return _TargetLogProbs.apply(hidden.to(dtype), linear.weight, linear.bias, targets, self)


def _blocks(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    width = max(256, BLOCK_LOGITS[hidden.device.type] // len(hidden) // 256 * 256)
    for start in range(0, len(weight), width):
        span = slice(start, start + width)
        block = weight[span].to(hidden.dtype)
        yield span, block, product(hidden, block, None if bias is None else bias[span].to(hidden.dtype))


class _TargetLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head) -> Tensor:
        parts = [
            head.block_forward(raw, targets - span.start, head.scale, head.cap)
            for span, _, raw in _blocks(hidden, weight, bias)
        ]
        totals = torch.stack([total for total, _ in parts]).logsumexp(0)
        ctx.save_for_backward(hidden, weight, bias, targets, totals)
        ctx.head = head
        return torch.stack([picked for _, picked in parts]).sum(0) - totals

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias, targets, totals), head = ctx.saved_tensors, ctx.head
        for_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        for_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for span, block, raw in _blocks(hidden, weight, bias):
            for_raw = head.block_backward(raw, targets - span.start, totals, gradient, head.scale, head.cap)
            for_hidden += product(for_raw, block.T)
            if for_weight is not None:
                for_weight[span] = weight_gradient(for_raw, hidden)
            if for_bias is not None:
                for_bias[span] = for_raw.sum(0, dtype=torch.float32)
        return for_hidden.to(hidden.dtype), for_weight, for_bias, None, None
