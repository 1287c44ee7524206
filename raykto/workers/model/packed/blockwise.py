"""Tree attention in plain matrix products, a block of queries at a time. The CPU's kernel, and a GPU's last resort.

FlexAttention has no backward pass on CPU, and torch's flash kernel there computes every masked pair. A block meets
only the keys that one of its queries sees. No attention weights are kept: backward computes them again. It is one
operator, so that a compiled layer has no graph break.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from raykto.workers.model.cpu.linear import has_onednn, product
from raykto.workers.model.devices import to_device, varying
from raykto.workers.model.packed.forest import Nodes
from raykto.workers.records import Array

QUERIES = 192  # in one block
BLOCK_COST = 4096  # of one more block, in pairs of a query and a key
KEY_COST = 16  # of gathering one more key, likewise
# Attention weights per key head, below which one batched call beats a call per head. oneDNN has no batched call.
SMALL_BLOCK = 1 << (15 if has_onednn() else 20)


def _pieces(queries: Nodes) -> Iterator[tuple[int, int]]:
    """Runs of parent and child, cut to the size of a block."""
    for start, end in pairwise([*queries.run_starts().tolist(), len(queries)]):
        count = -(-(end - start) // QUERIES)
        yield from pairwise(start + (end - start) * part // count for part in range(count + 1))


def _cost(queries: int, seen: Array) -> int:
    return BLOCK_COST + (queries + KEY_COST) * int(np.count_nonzero(seen))


def _cut(queries: Nodes, keys: Nodes, window: int | None) -> list[tuple[int, int, Array]]:
    """Each block's queries, and which keys they see. Short branches share a block, and so one reading of a prefix."""
    blocks: list[tuple[int, int, Array]] = []
    for start, end in _pieces(queries):
        seen = keys.seen_by(queries[end - 1 : end], window and window + end - 1 - start)[0]
        if blocks and end - blocks[-1][0] <= QUERIES:
            first, _, before = blocks[-1]
            if _cost(end - first, before | seen) <= _cost(start - first, before) + _cost(end - start, seen):
                blocks[-1] = first, end, before | seen
                continue
        blocks.append((start, end, seen))
    return blocks


class BlockwiseMask:
    """The blocks, in tensors that an operator can take."""

    MULTIPLE, FEWEST = 1, 2  # of tokens

    def __init__(self, queries: Nodes, keys: Nodes, window: int | None, device: torch.device) -> None:
        table: list[int] = []
        hidden = [np.zeros(2, bool)]  # never size 0 or 1, for which a layer would be compiled again
        for start, end, seen in _cut(queries, keys, window):
            visible = keys[seen].seen_by(queries[start:end], window)
            unmasked = int(np.argmin(np.r_[visible.all(axis=0), False]))
            bounds = np.flatnonzero(np.diff(seen, prepend=False, append=False)).tolist()
            table += [start, end, visible.shape[1] - unmasked, len(bounds), *bounds]
            hidden.insert(-1, ~visible[:, unmasked:].ravel())
        self.table = varying(torch.tensor(table), 0)  # stays on the host
        self.bias = varying(to_device(np.where(np.concatenate(hidden), -np.inf, 0), device, torch.float32), 0)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float | None, sinks: Tensor | None
    ) -> Tensor:
        return _attend(query, key, value, sinks, self.table, self.bias, scale, cap)


class _Block(NamedTuple):
    rows: slice  # among the queries
    spans: list[slice]  # among the keys
    bias: Tensor  # [queries, 1, last keys]; all queries see the keys before those

    def gather(self, tensor: Tensor) -> Tensor:
        parts = [tensor[0, :, span] for span in self.spans]
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0].contiguous()

    def scatter_add(self, total: Tensor, gathered: Tensor) -> None:
        parts = gathered.split([span.stop - span.start for span in self.spans], dim=1)
        for span, part in zip(self.spans, parts, strict=True):
            total[0, :, span] += part


def _blocks(table: Tensor, bias: Tensor) -> Iterator[_Block]:
    numbers, used = iter(table.tolist()), 0
    for start in numbers:
        end, masked, bounds = next(numbers), next(numbers), next(numbers)
        spans = [slice(next(numbers), next(numbers)) for _ in range(bounds // 2)]
        size = (end - start) * masked
        yield _Block(slice(start, end), spans, bias[used : used + size].view(end - start, 1, masked))
        used += size


def _times(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` for each head."""
    return product(left[0], right[0])[None] if len(left) == 1 else left @ right.mT


def _by_key_head(tensor: Tensor, heads: int) -> Tensor:
    """[1, tokens, query heads, width] as [key heads, tokens, the query heads that share one, width]."""
    return tensor[0].unflatten(1, (heads, -1)).transpose(0, 1)


def _scaled(query: Tensor, heads: int, scale: float) -> Tensor:
    grouped = _by_key_head(query.transpose(1, 2), heads)
    return torch.mul(grouped, scale, out=query.new_empty(grouped.shape))


def _weights(
    queries: Tensor, keys: Tensor, bias: Tensor, cap: float | None, sinks: Tensor | None
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """For some key heads at a time: their attention weights, a sink's last, and the slope of the soft cap."""
    heads, count, group, _ = queries.shape
    seen = keys.shape[1]
    together = 1 if queries.is_cpu and count * group * seen >= SMALL_BLOCK else heads
    for first in range(0, heads, together):
        some = slice(first, first + together)
        logits = _times(queries[some].flatten(1, 2), keys[some]).float().view(together, count, group, seen)
        slope = None
        if cap is not None:
            slope = 1 - logits.div_(cap).tanh_().square().flatten(1, 2)
            logits *= cap
        logits[..., seen - bias.shape[2] :] += bias
        if sinks is not None:
            column = sinks.float().view(heads, 1, group, 1)[some].expand(-1, count, -1, -1)
            logits = torch.cat([logits, column], dim=-1)
        yield some, torch.softmax(logits, -1, out=logits).flatten(1, 2), slope


@torch.library.custom_op("raykto::blockwise_attention", mutates_args=())
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    table: Tensor,
    bias: Tensor,
    scale: float,
    cap: float | None,
) -> Tensor:
    heads = key.shape[1]
    queries, output = _scaled(query, heads, scale), _empty_output(query, key, value)
    outputs = _by_key_head(output, heads)
    for block in _blocks(table, bias):
        keys, values = block.gather(key), block.gather(value)
        for some, weights, _ in _weights(queries[:, block.rows], keys, block.bias, cap, sinks):
            mixed = _times(weights[..., : keys.shape[1]].to(value.dtype), values[some].mT)
            outputs[some, block.rows] = mixed.unflatten(1, (-1, queries.shape[2]))
    return output


@torch.library.custom_op("raykto::blockwise_attention_backward", mutates_args=())
def _attend_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    table: Tensor,
    bias: Tensor,
    scale: float,
    cap: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    heads, group = key.shape[1], query.shape[1] // key.shape[1]
    queries, gradients = _scaled(query, heads, scale), _by_key_head(gradient, heads).contiguous()
    for_query, for_key, for_value, for_sinks = _zero_gradients(gradient, query, key, value)
    for_queries = _by_key_head(for_query.transpose(1, 2), heads)
    for block in _blocks(table, bias):
        keys, values = block.gather(key), block.gather(value)
        seen = keys.shape[1]
        for some, weights, slope in _weights(queries[:, block.rows], keys, block.bias, cap, sinks):
            for_output = gradients[some, block.rows].flatten(1, 2)
            for_weights = _times(for_output, values[some]).float()
            if sinks is not None:
                for_weights = torch.nn.functional.pad(for_weights, (0, 1))
            for_logits = torch._softmax_backward_data(for_weights, weights, -1, weights.dtype, grad_input=for_weights)
            if sinks is not None:
                for_sinks.view(heads, group)[some] += for_logits[..., -1].unflatten(1, (-1, group)).sum(1)
            if slope is not None:
                for_logits[..., :seen] *= slope
            for_logits, weights = for_logits[..., :seen].to(key.dtype), weights[..., :seen].to(key.dtype)
            for_queries[some, block.rows] = _times(for_logits, keys[some].mT).unflatten(1, (-1, group))
            block.scatter_add(for_key[:, some], _times(queries[some, block.rows].flatten(1, 2).mT, for_logits.mT).mT)
            block.scatter_add(for_value[:, some], _times(for_output.mT, weights.mT).mT)
    return for_query.mul_(scale), for_key, for_value, for_sinks


def _empty_output(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])


def _zero_gradients(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """A prefix's keys sum over many blocks, which bf16 would round."""
    summed = (each.new_zeros(each.shape, dtype=torch.float32) for each in (key, value))
    return torch.zeros_like(query), *summed, query.new_zeros(query.shape[1], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.scale, ctx.cap = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    inputs = ctx.saved_tensors
    pairs = zip(_attend_backward(gradient, *inputs, ctx.scale, ctx.cap), inputs[:4], strict=True)
    return *(None if given is None else found.to(given.dtype) for found, given in pairs), None, None, None, None


_attend.register_fake(_empty_output)
_attend_backward.register_fake(_zero_gradients)
_attend.register_autograd(_backward, setup_context=_save)
