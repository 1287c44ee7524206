"""Sequences as prefix trees: a run of tokens that several share from their start stands once.

A node is an input token. A sequence's last token is only predicted, so it is no node of that sequence.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from raykto.workers.records import Array, Sequence, shared_length


@dataclass(frozen=True)
class Nodes:
    """A depth-first walk numbers the nodes, so a node's subtree is a range of numbers."""

    numbers: Array
    ends: Array  # the first number after the node's subtree
    positions: Array

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, which: slice | Array) -> "Nodes":
        return Nodes(self.numbers[which], self.ends[which], self.positions[which])

    def __add__(self, other: "Nodes") -> "Nodes":
        return Nodes(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    def seen_by(self, queries: "Nodes", window: int | None) -> Array:
        """[queries, these nodes]: a token attends to itself and its ancestors."""
        numbers = queries.numbers[:, None]
        visible = (self.numbers <= numbers) & (numbers < self.ends)
        if window:
            visible &= queries.positions[:, None] - self.positions < window
        return visible

    def run_starts(self) -> Array:
        """Where a node is not the child of the one before it."""
        descends = (self.numbers[:-1] < self.numbers[1:]) & (self.numbers[1:] < self.ends[:-1])
        is_child = descends & (np.diff(self.positions) == 1)
        return np.flatnonzero(np.r_[True, ~is_child])


def _walk(sequences: list[Sequence]) -> Iterator[tuple[int, Array, int]]:
    """In depth-first order: each sequence's index, its inputs, and how many of them the one before has too."""
    inputs = [sequence.tokens[:-1] for sequence in sequences]
    previous = np.empty(0, np.int32)
    for index in sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes()):
        yield index, inputs[index], shared_length(previous, inputs[index])
        previous = inputs[index]


def tree_tokens(sequences: list[Sequence]) -> int:
    """How many tokens go through the model for these sequences together."""
    return sum(len(inputs) - shared for _, inputs, shared in _walk(sequences))


class Forest:
    """Nodes stand in the order in which they are computed: all that the first `leading` sequences need, then the rest.

    Each part is depth-first, so a node always comes after its ancestors.
    """

    def __init__(self, sequences: list[Sequence], leading: int = 0) -> None:
        paths = [np.empty(0, np.int64)] * len(sequences)
        path, count, runs = np.empty(0, np.int64), 0, []
        for index, inputs, shared in _walk(sequences):
            runs.append((index, inputs[shared:], np.arange(shared, len(inputs))))
            path = paths[index] = np.r_[path[:shared], count : count + len(inputs) - shared]
            count += len(inputs) - shared
        ends, counted = np.empty(count, np.int64), 0
        for index, tokens, _ in runs:
            counted += len(tokens)
            ends[paths[index]] = counted
        is_later = np.ones(count, bool)
        for path in paths[:leading]:
            is_later[path] = False
        order = np.argsort(is_later, kind="stable")
        places = np.argsort(order)
        positions = np.concatenate([positions for _, _, positions in runs])
        self.tokens = np.concatenate([tokens for _, tokens, _ in runs])[order]
        self.nodes = Nodes(order, ends[order], positions[order])
        self.paths = [places[path] for path in paths]  # for each sequence, the nodes of its inputs
        self.leading_nodes = count - int(is_later.sum())

    def last_readers(self) -> Array:
        """For each node, the last node that attends to it."""
        readers = np.zeros(len(self.nodes), np.int64)
        for path in sorted(self.paths, key=lambda path: path[-1]):
            readers[path] = path[-1]
        return readers

    def edges(self) -> tuple[list[set[int]], list[int]]:
        """An edge is a run of nodes that belong to the same sequences. Return each sequence's edges, and all sizes."""
        is_start = np.r_[True, np.diff(self.nodes.ends) != 0, True]
        is_start[self.nodes.run_starts()] = True
        is_start[[path[-1] + 1 for path in self.paths]] = True
        edge_of = np.cumsum(is_start) - 1
        edges = [set(edge_of[path[is_start[path]]].tolist()) for path in self.paths]
        return edges, np.diff(np.flatnonzero(is_start)).tolist()
