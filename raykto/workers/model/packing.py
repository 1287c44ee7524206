"""Lays sequences out as forward passes: packed trees of prompts and branches, or plain rows of similar length.

Passes and layouts are not dataclasses, because DDP and FSDP take those apart and copy them.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from raykto.workers.records import IGNORED, Array, Sequence

Item = tuple[int, Sequence]  # a sequence, and the slot of the result that its log-prob goes to
FILLER = Sequence(np.zeros(2, np.int32), np.zeros(1, np.int32))
MOST_PADDING = 0.1


def to_device(array: Array, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    tensor = torch.tensor(array, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Segment(NamedTuple):
    """Tokens that attend causally to each other, and to all of a prefix elsewhere."""

    start: int
    end: int
    prefix_start: int = 0
    prefix_end: int = 0


class Layout:
    """Who attends to whom in one flat sequence. With a `parent`, prefixes lie in that earlier pass."""

    def __init__(self, segments: list[Segment], device: torch.device, parent: "Layout | None" = None) -> None:
        self.segments, self.device, self.parent = segments, device, parent
        self.tokens = segments[-1].end
        self.longest = max(end - start + prefix_end - prefix_start for start, end, prefix_start, prefix_end in segments)
        self.kept: list[tuple[Tensor, Tensor]] | None = None  # each layer's keys and values, for a child to take

    @cached_property
    def varlen(self) -> tuple[Tensor, Tensor, Tensor, int]:
        """Which keys to gather so that each segment follows its prefix; query and key offsets; the longest query."""
        own = self.parent.tokens if self.parent else 0  # this pass's keys stand behind the parent's
        keys = [np.r_[s.prefix_start : s.prefix_end, own + s.start : own + s.end] for s in self.segments]
        query_offsets = np.array([0, *(segment.end for segment in self.segments)])
        return (
            to_device(np.concatenate(keys), self.device),
            to_device(query_offsets, self.device, torch.int32),
            to_device(np.cumsum([0, *map(len, keys)]), self.device, torch.int32),
            int(np.diff(query_offsets).max()),
        )


class Placed(NamedTuple):
    """Where a sequence's inputs lie among a pass's flattened tokens."""

    slot: int
    sequence: Sequence
    prefix_start: int  # of the prompt without its last token
    start: int  # of that last token, which predicts the first completion token


class Pass:
    """One call of the model."""

    def __init__(
        self, ids: Array, positions: Array, placed: list[Placed], layout: Layout | None, device: torch.device
    ) -> None:
        self.placed, self.layout, self.device = placed, layout, device
        self.ids, self.positions = to_device(ids, device), to_device(positions, device)
        targets = np.concatenate([each.sequence.targets for each in placed])
        picks = np.concatenate([each.start + np.arange(len(each.sequence.completion)) for each in placed])
        slots = np.repeat([each.slot for each in placed], [len(each.sequence.completion) for each in placed])
        self.picks, self.targets, self.slots = (
            to_device(a[targets != IGNORED], device) for a in (picks, targets, slots)
        )


def _branch(sequence: Sequence) -> Array:
    return np.concatenate([sequence.prompt[-1:], sequence.completion[:-1]])


def by_prompt(items: Iterable[Item]) -> dict[bytes, list[Item]]:
    trees: dict[bytes, list[Item]] = {}
    for item in items:
        trees.setdefault(item[1].prompt.tobytes(), []).append(item)
    return trees


def pack(items: list[Item], device: torch.device, parent: Pass | None = None) -> Pass:
    """Each prompt once, then its branches. With a `parent` that holds the prompts, the branches alone."""
    known = {each.sequence.prompt.tobytes(): each.prefix_start for each in parent.placed} if parent else {}
    ids, positions, segments, placed, at = [], [], [], [], 0
    for key, members in by_prompt(items).items():
        prefix, prefix_start = members[0][1].prompt[:-1], known[key] if parent else at
        for number, (slot, sequence) in enumerate(members):
            branch = _branch(sequence)
            if parent is None and number == 0:  # a prompt and its first branch are one plain causal run
                ids.append(prefix)
                positions.append(np.arange(len(prefix)))
                at += len(prefix)
                segments.append(Segment(prefix_start, at + len(branch)))
            else:
                segments.append(Segment(at, at + len(branch), prefix_start, prefix_start + len(prefix)))
            ids.append(branch)
            positions.append(len(prefix) + np.arange(len(branch)))
            placed.append(Placed(slot, sequence, prefix_start, at))
            at += len(branch)
    layout = Layout(segments, device, parent.layout if parent else None)
    return Pass(np.concatenate(ids)[None], np.concatenate(positions)[None], placed, layout, device)


def packs_within(items: list[Item], budget: int, device: torch.device) -> list[Pass]:
    """Packs of about `budget` tokens. A long prompt always gets as many tokens of branches as its own."""
    groups: list[list[Item]] = []
    used = budget
    for members in by_prompt(items).values():
        prompt = len(members[0][1].prompt)
        if used + prompt + sum(len(sequence.completion) for _, sequence in members) > budget:
            groups.append([])
            used = 0
        used += prompt
        for item in members:
            if groups[-1] and used + len(item[1].completion) > max(budget, 2 * prompt) and used > prompt:
                groups.append([])
                used = prompt
            groups[-1].append(item)
            used += len(item[1].completion)
    return [pack(group, device) for group in groups]


def _padded(items: list[Item], device: torch.device) -> Pass:
    """Padding is on the right, where no causal model's real tokens can see it."""
    width = max(len(sequence) for _, sequence in items)
    ids, placed = np.zeros((len(items), width), np.int64), []
    for row, (slot, sequence) in enumerate(items):
        ids[row, : len(sequence)] = np.concatenate([sequence.prompt, sequence.completion])
        placed.append(Placed(slot, sequence, row * width, row * width + len(sequence.prompt) - 1))
    return Pass(ids, np.broadcast_to(np.arange(width), ids.shape), placed, None, device)


def rows_within(items: list[Item], budget: int, device: torch.device, padding: float = MOST_PADDING) -> list[Pass]:
    """Batches of whole sequences, each at most `padding` shorter than its batch's longest."""
    batches: list[list[Item]] = []
    for item in sorted(items, key=lambda item: -len(item[1])):
        width = len(batches[-1][0][1]) if batches else 0
        if not batches or len(item[1]) < (1 - padding) * width or (len(batches[-1]) + 1) * width > budget:
            batches.append([])
        batches[-1].append(item)
    return [_padded(batch, device) for batch in batches]
