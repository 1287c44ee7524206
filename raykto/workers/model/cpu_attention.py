"""Tree attention on CPU, without masks or copies of a prompt's keys.

A branch attends to itself and to its prompt in two flash calls, whose results merge by their log-sum-exps. Given
the merged result, the flash backward of each call returns exactly that call's share of the gradient.
"""

from typing import Any

import torch
from torch import Tensor

from raykto.workers.model.packing import Layout

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def _calls(layout: Layout) -> list[tuple[slice, slice, bool]]:
    """Queries, keys, and whether causal."""
    own = [(slice(start, end), slice(start, end), True) for start, end, _, _ in layout.segments]
    return own + [(slice(start, end), slice(*prefix), False) for start, end, *prefix in layout.lookbacks]


class CpuTreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        earlier: tuple[Tensor, ...] | None,
        layout: Layout,
        scale: float,
    ) -> Tensor:
        _, heads, tokens, width = query.shape
        output = query.new_empty(1, tokens, heads, width)
        by_head, totals = output.transpose(1, 2), torch.empty(1, tokens, heads).transpose(1, 2)
        for rows, columns, causal in _calls(layout):
            keys, values = earlier if earlier and not causal else (key, value)
            part, total = _forward(
                query[:, :, rows], keys[:, :, columns], values[:, :, columns], 0.0, causal, scale=scale
            )
            if causal:
                by_head[:, :, rows], totals[:, :, rows] = part, total
            else:
                share = (total - totals[:, :, rows]).sigmoid()[..., None]
                by_head[:, :, rows].lerp_(part, share.to(part.dtype))
                totals[:, :, rows] = total.logaddexp(totals[:, :, rows])
        ctx.save_for_backward(query, key, value, output, totals)
        ctx.layout, ctx.scale = layout, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, totals = ctx.saved_tensors
        gradient, output = gradient.contiguous().transpose(1, 2), output.transpose(1, 2)
        results = [torch.empty_like(each) for each in (query, key, value)]
        for rows, columns, causal in _calls(ctx.layout):
            inputs = gradient[:, :, rows], query[:, :, rows], key[:, :, columns], value[:, :, columns]
            parts = _backward(*inputs, output[:, :, rows], totals[:, :, rows], 0.0, causal, scale=ctx.scale)
            for result, part, span in zip(results, parts, (rows, columns, columns), strict=True):
                if causal:  # these come first, and cover every token once
                    result[:, :, span] = part
                else:
                    result[:, :, span] += part
        return *results, None, None, None
