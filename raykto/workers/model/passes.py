"""One call of the model, and the plainest way to make such calls: whole sequences in rows.

A pass is no dataclass, because DDP and FSDP take those apart and copy them.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from raykto.workers.model.devices import to_device
from raykto.workers.records import IGNORED, Array, Sequence

Item = tuple[int, Sequence]  # a sequence, and the slot of the result that its log-prob goes to
FILLER = Sequence(np.zeros(2, np.int32), np.zeros(1, np.int32))
MOST_PADDING = 0.1


class Member(NamedTuple):
    """A sequence in a pass."""

    slot: int
    sequence: Sequence
    rows: Array  # of its inputs among the pass's flattened tokens; out of range where another pass has them
    with_gradient: bool


def _predictions(member: Member, tokens: int) -> Array:
    """[5, scored tokens that this pass predicts]: row, target, place in the completion, slot, has a gradient."""
    rows = member.rows[len(member.sequence.prompt) - 1 :]
    targets = member.sequence.targets
    here = (rows >= 0) & (rows < tokens) & (targets != IGNORED)
    return np.stack(
        np.broadcast_arrays(rows[here], targets[here], np.flatnonzero(here), member.slot, member.with_gradient)
    )


class Pass:
    def __init__(
        self, ids: Array, positions: Array, members: list[Member], device: torch.device, layout: Any = None
    ) -> None:
        self.members, self.layout, self.device = members, layout, device
        self.with_gradient = any(member.with_gradient for member in members)
        self.ids = to_device(ids, device)
        self.positions = to_device(positions, device)
        predictions = [np.empty((5, 0), np.int64), *(_predictions(member, ids.size) for member in members)]
        rows, targets, places, slots, with_gradient = np.concatenate(predictions, axis=1)
        # The head sees a prediction once, however many sequences make it. Two spare ones keep its input from
        # having size 0 or 1, for which compiled code would be compiled again.
        distinct, uses = np.unique(np.r_[rows << 32 | targets, 0, 1], return_inverse=True)
        self.rows = to_device(distinct >> 32, device)
        self.targets = to_device(distinct & 0xFFFFFFFF, device)
        self.distinct_rows = to_device(np.unique(distinct >> 32), device)
        self.uses = to_device(uses[:-2], device)
        self.slots = to_device(slots, device)
        self.places = to_device(places, device)
        self.has_gradient = to_device(with_gradient, device, torch.bool)


def _padded(items: list[Item], with_gradient: bool, device: torch.device) -> Pass:
    """Padding is on the right, where no causal model's real tokens can see it."""
    width = max(len(sequence) for _, sequence in items)
    ids, members = np.zeros((len(items), width), np.int64), []
    for row, (slot, sequence) in enumerate(items):
        ids[row, : len(sequence)] = sequence.tokens
        members.append(Member(slot, sequence, row * width + np.arange(len(sequence) - 1), with_gradient))
    return Pass(ids, np.broadcast_to(np.arange(width), ids.shape), members, device)


def rows_within(
    items: list[Item], with_gradient: bool, budget: int, device: torch.device, padding: float
) -> list[Pass]:
    """Batches of whole sequences, each at most `padding` shorter than its batch's longest."""
    batches: list[list[Item]] = []
    for item in sorted(items, key=lambda item: -len(item[1])):
        width = len(batches[-1][0][1]) if batches else 0
        if not batches or len(item[1]) < (1 - padding) * width or (len(batches[-1]) + 1) * width > budget:
            batches.append([])
        batches[-1].append(item)
    return [_padded(batch, with_gradient, device) for batch in batches]
