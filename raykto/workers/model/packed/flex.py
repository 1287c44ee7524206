"""Tree attention as FlexAttention, the GPU's kernel. It reads a prefix's keys in place, and skips masked tiles."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from raykto.workers.model.devices import compile_whole, to_device, varying
from raykto.workers.model.packed.forest import Nodes
from raykto.workers.records import Array

TILE = 128
TABLE = 1 << 17  # tokens


def _extremes(values: Array) -> tuple[Array, Array]:
    tiles = values.reshape(-1, TILE)
    return tiles.min(axis=1), tiles.max(axis=1)


def tiles(queries: Nodes, keys: Nodes, window: int | None) -> tuple[Array, Array]:
    """[query tiles, key tiles]: those that need the mask, and those that are visible whole.

    They follow from each tile's extremes, so no mask of tokens by tokens is ever made.
    """
    lowest_query, highest_query = (each[:, None] for each in _extremes(queries.numbers))
    lowest_key, highest_key = _extremes(keys.numbers)
    first_end, last_end = _extremes(keys.ends)
    touched = (lowest_key <= highest_query) & (lowest_query < last_end)
    whole = (highest_key <= lowest_query) & (highest_query < first_end)
    if window:
        earliest_query, latest_query = (each[:, None] for each in _extremes(queries.positions))
        earliest_key, latest_key = _extremes(keys.positions)
        touched &= earliest_query - latest_key < window
        whole &= latest_query - earliest_key < window
    return touched & ~whole, whole


def _listed(chosen: Array, device: torch.device) -> list[Tensor]:
    """As FlexAttention takes tiles: how many each row has, and which."""
    counts = chosen.sum(axis=1)[None, None]
    columns = np.argsort(~chosen, axis=1, kind="stable")[None, None]
    return [
        varying(to_device(counts, device, torch.int32), 2),
        varying(to_device(np.ascontiguousarray(columns), device, torch.int32), 2, 3),
    ]


def _table(values: Array, device: torch.device) -> Tensor:
    """For the mask to index. Its size is fixed, which keeps size variables out of the code inside the kernel."""
    table = torch.empty(max(TABLE, len(values)), dtype=torch.int32, device=device)
    table[: len(values)] = to_device(values, device, torch.int32)
    return table


class FlexMask:
    """Only tensors vary between batches, so one compiled layer serves them all."""

    MULTIPLE, FEWEST = TILE, 2 * TILE  # of tokens; a single tile would be compiled apart

    def __init__(self, queries: Nodes, keys: Nodes, window: int | None, device: torch.device) -> None:
        self.window = window
        self.query_numbers = _table(queries.numbers, device)
        self.query_positions = _table(queries.positions, device)
        self.key_numbers = _table(keys.numbers, device)
        self.key_ends = _table(keys.ends, device)
        self.key_positions = _table(keys.positions, device)
        partial, whole = tiles(queries, keys, window)
        self.tiles = [each for chosen in (partial, whole, partial.T, whole.T) for each in _listed(chosen, device)]

    def block_mask(self, queries: int, keys: int) -> BlockMask:
        def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            number = self.query_numbers[query]
            is_ancestor = (self.key_numbers[key] <= number) & (number < self.key_ends[key])
            if self.window:
                return is_ancestor & (self.query_positions[query] - self.key_positions[key] < self.window)
            return is_ancestor

        return BlockMask((queries, keys), *self.tiles, BLOCK_SIZE=(TILE, TILE), mask_mod=visible)  # type: ignore[misc,arg-type]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float | None, sinks: Tensor | None
    ) -> Tensor:
        if torch.compiler.is_compiling():
            return _attend(self, query, key, value, scale, cap, sinks)
        inputs = (varying(each, 2) for each in (query, key, value))
        return _compiled()(self, *inputs, scale, cap, sinks)


def _attend(
    mask: FlexMask, query: Tensor, key: Tensor, value: Tensor, scale: float, cap: float | None, sinks: Tensor | None
) -> Tensor:
    options: dict[str, Any] = {
        "score_mod": None if cap is None else lambda logit, batch, head, query, key: cap * torch.tanh(logit / cap),
        "block_mask": mask.block_mask(query.shape[2], key.shape[2]),
        "scale": scale,
        "enable_gqa": True,
        "kernel_options": {"IS_DIVISIBLE": True},  # by TILE, which the compiler cannot see of a size that varies
    }
    if sinks is None:
        return flex_attention(query, key, value, **options).transpose(1, 2)
    output, totals = flex_attention(query, key, value, return_aux=AuxRequest(lse=True), **options)
    assert totals.lse is not None
    kept = torch.sigmoid(totals.lse - sinks.float()[:, None])  # the share of attention that a sink leaves
    return (output * kept[..., None]).to(query.dtype).transpose(1, 2)


@cache
def _compiled() -> Callable[..., Tensor]:
    """Uncompiled, FlexAttention would compute and keep the score of every pair."""
    return compile_whole(_attend)
