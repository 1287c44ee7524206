"""Tree attention on CPU, a block of queries at a time, with its products in oneDNN.

Torch's flash kernel cannot attend to a prefix without a mask, and multiplies through MKL. Like it, this keeps no
attention weights: backward computes them again.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from raykto.workers.model.cpu_linear import product
from raykto.workers.model.packing import Layout, Segment

QUERIES = 256
SMALL_BLOCK = 1 << 15  # attention weights per key head, below which one batched call beats a call per head


def _times(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` for each head."""
    return product(left[0], right[0])[None] if len(left) == 1 else left @ right.mT


@lru_cache(maxsize=2)
def _runs(layout: Layout, dtype: torch.dtype) -> list[tuple[Segment, Tensor]]:
    """The segments, each with the mask among one block's own tokens. Short branches of a prompt share a block."""
    groups: list[list[Segment]] = []
    for segment in layout.segments:
        if not (groups and groups[-1][0][2:] == segment[2:] and segment.end - groups[-1][0].start <= QUERIES):
            groups.append([])
        groups[-1].append(segment)
    runs = []
    for group in groups:
        run = group[0]._replace(end=group[-1].end)
        mask = torch.full((min(QUERIES, run.end - run.start),) * 2, -torch.inf, dtype=dtype).triu(1)
        for later in group[1:]:
            mask[later.start - run.start :, : later.start - run.start] = -torch.inf
        runs.append((run, mask[:, None]))
    return runs


def _visible(own: Tensor, prefixes: Tensor, segment: Segment) -> Tensor:
    start, end, prefix_start, prefix_end = segment
    return torch.cat([prefixes[0, :, prefix_start:prefix_end], own[0, :, start:end]], dim=1)


def _blocks(
    queries: Tensor, keys: Tensor, segment: Segment, mask: Tensor
) -> Iterator[tuple[slice, slice, int, Tensor]]:
    """For each block: its key heads, its rows among the queries, how many keys it sees, and its weights."""
    heads, _, group, _ = queries.shape
    for first in range(segment.start, segment.end, QUERIES):
        count = min(QUERIES, segment.end - first)
        rows, seen = slice(first, first + count), keys.shape[1] - (segment.end - first - count)
        together = heads if count * group * seen < SMALL_BLOCK else 1
        for some in (slice(head, head + together) for head in range(0, heads, together)):
            logits = _times(queries[some, rows].flatten(1, 2), keys[some, :seen])
            logits.view(together, count, group, seen)[..., -count:] += mask[:count, :, :count]
            yield some, rows, seen, logits.softmax(-1)


def _by_key_head(tensor: Tensor, heads: int) -> Tensor:
    """[1, tokens, query heads, width] as [key heads, tokens, the query heads that share one, width]."""
    return tensor[0].unflatten(1, (heads, -1)).transpose(0, 1)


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
        heads, by_token = key.shape[1], query.transpose(1, 2)
        grouped = _by_key_head(by_token, heads)
        queries, output = torch.mul(grouped, scale, out=query.new_empty(grouped.shape)), query.new_empty(by_token.shape)
        outputs = _by_key_head(output, heads)
        for segment, mask in _runs(layout, query.dtype):
            keys, values = (
                _visible(*pair, segment) for pair in zip((key, value), earlier or (key, value), strict=True)
            )
            for some, rows, seen, weights in _blocks(queries, keys, segment, mask):
                outputs[some, rows] = _times(weights, values[some, :seen].mT).unflatten(1, (-1, queries.shape[2]))
        ctx.save_for_backward(queries, key, value)
        ctx.layout, ctx.scale = layout, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, key, value = ctx.saved_tensors
        heads, _, group, _ = queries.shape
        gradients, for_query = _by_key_head(gradient, heads).contiguous(), gradient.new_empty(gradient.shape)
        for_queries, for_key, for_value = _by_key_head(for_query, heads), torch.zeros_like(key), torch.zeros_like(value)
        for segment, mask in _runs(ctx.layout, queries.dtype):
            keys, values = _visible(key, key, segment), _visible(value, value, segment)
            for_keys, for_values = (each.new_zeros(each.mT.shape) for each in (keys, values))
            for some, rows, seen, weights in _blocks(queries, keys, segment, mask):
                for_output = gradients[some, rows].flatten(1, 2)
                for_weights = _times(for_output, values[some, :seen])
                for_logits = torch.ops.aten._softmax_backward_data(for_weights, weights, -1, weights.dtype)
                for_queries[some, rows] = _times(for_logits, keys[some, :seen].mT).unflatten(1, (-1, group))
                for_keys[some, :, :seen] += _times(queries[some, rows].flatten(1, 2).mT, for_logits.mT)
                for_values[some, :, :seen] += _times(for_output.mT, weights.mT)
            prefix = segment.prefix_end - segment.prefix_start
            for total, part in ((for_key, for_keys.mT), (for_value, for_values.mT)):
                total[0, :, segment.prefix_start : segment.prefix_end] += part[:, :prefix]
                total[0, :, segment.start : segment.end] += part[:, prefix:]
        return for_query.mul_(ctx.scale).transpose(1, 2), for_key, for_value, None, None, None
