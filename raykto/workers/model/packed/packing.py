"""Cuts a forest into passes. Each hands the next the keys and values of the nodes that later ones attend to."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch

from raykto.workers.model.devices import to_device, varying
from raykto.workers.model.packed.attention import Layout
from raykto.workers.model.packed.blockwise import BlockwiseMask
from raykto.workers.model.packed.flex import FlexMask
from raykto.workers.model.packed.forest import Forest, Nodes
from raykto.workers.model.passes import Item, Member, Pass
from raykto.workers.records import Array

Kernel = Literal["blockwise", "flex"]
_MASKS: dict[Kernel, Any] = {"blockwise": BlockwiseMask, "flex": FlexMask}


@dataclass(frozen=True)
class Packer:
    kernel: Kernel
    window: int | None  # of the model's sliding layers
    device: torch.device

    def pack(self, trained: list[Item], scored: list[Item], budget: int) -> list[Pass]:
        """One pass with gradients for all of `trained`, then what `scored` adds, at most `budget` tokens at a time.

        They must run in order, once.
        """
        items = trained + scored
        if not items:
            return []
        forest = Forest([sequence for _, sequence in items], len(trained))
        rest = len(forest.nodes) - forest.leading_nodes
        cuts = forest.leading_nodes + np.linspace(0, rest, -(-rest // max(1, budget)) + 1).astype(int)
        readers = forest.last_readers()
        passes: list[Pass] = []
        earlier = np.empty(0, np.int64)  # the nodes of this pass's past
        past_nodes, past = forest.nodes[earlier], None
        for start, end in pairwise(sorted({0, *cuts.tolist()})):
            own = self._padded(forest.nodes[start:end], len(forest.nodes))
            keys = past_nodes + own
            held = np.r_[earlier, start:end]
            needed = readers[held] >= end
            rows = np.r_[: len(earlier), len(past_nodes) : len(past_nodes) + end - start][needed]
            keep = varying(to_device(self._zero_padded(rows), self.device), 0)
            masks = {window: _MASKS[self.kernel](own, keys, window, self.device) for window in {None, self.window}}
            layout = Layout(masks, keep, past, kept=[])
            members = [
                Member(slot, sequence, np.where(path < end, path - start, -1), index < len(trained))
                for index, ((slot, sequence), path) in enumerate(zip(items, forest.paths, strict=True))
                if path[-1] >= start and path[0] < end
            ]
            ids = self._zero_padded(forest.tokens[start:end])
            passes.append(Pass(ids[None], own.positions[None], members, self.device, layout))
            earlier = held[needed]
            past_nodes = self._padded(forest.nodes[earlier], len(forest.nodes) + len(own))
            past = layout.kept
        return passes

    def _spare(self, count: int) -> int:
        """How much padding the kernel wants behind `count` tokens."""
        mask = _MASKS[self.kernel]
        return max(mask.FEWEST - count, -count % mask.MULTIPLE)

    def _zero_padded(self, values: Array) -> Array:
        return np.pad(values, (0, self._spare(len(values))))

    def _padded(self, nodes: Nodes, unused_number: int) -> Nodes:
        """Each spare token is a tree of its own."""
        numbers = unused_number + np.arange(self._spare(len(nodes)))
        return nodes + Nodes(numbers, numbers + 1, np.zeros_like(numbers))
