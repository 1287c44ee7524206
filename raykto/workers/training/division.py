"""How workers and micro-batches share a step: evenly in work, with a tree cut only where it is too large."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from raykto.workers.model.packed.forest import Forest
from raykto.workers.records import Sequence

PASSES = 3  # a token with gradients costs about three without
FINENESS = (1, 2, 4)  # parts per worker to try: small ones even out better, and large ones share more


@dataclass
class _Group:
    examples: list[int] = field(default_factory=list)
    edges: set[int] = field(default_factory=set)
    tokens: int = 0


class Division:
    """`examples` holds each one's trained sequences, which stay together; `scored`, its tokens without gradients."""

    def __init__(self, examples: list[list[Sequence]], scored: list[int], shared: bool) -> None:
        sequences = [sequence for example in examples for sequence in example]
        if shared:
            edges, self._sizes = Forest(sequences).edges()
        else:
            edges, self._sizes = [{at} for at in range(len(sequences))], [len(each) - 1 for each in sequences]
        width = len(examples[0])
        self._edges = [set().union(*edges[at : at + width]) for at in range(0, len(edges), width)]
        self._scored = scored
        # Edges are numbered depth-first, and so then are the examples.
        self._order = sorted(range(len(examples)), key=lambda example: sorted(edges[example * width]))

    def _tokens(self, edges: Iterable[int]) -> int:
        return sum(self._sizes[edge] for edge in edges)

    def _group(self, examples: list[int]) -> _Group:
        edges = set().union(*(self._edges[example] for example in examples))
        return _Group(examples, edges, self._tokens(edges))

    def _added(self, group: _Group, part: _Group) -> int:
        return self._tokens(part.edges - group.edges)

    def _join(self, group: _Group, part: _Group) -> None:
        group.tokens += self._added(group, part)
        group.edges |= part.edges
        group.examples += part.examples

    def _work(self, group: _Group) -> int:
        return PASSES * group.tokens + sum(self._scored[example] for example in group.examples)

    def _subtrees(self, examples: list[int], limit: int) -> Iterator[_Group]:
        """Cut examples that are in depth-first order, nearest the root first, until each part is within `limit`."""
        waiting = [examples]
        while waiting:
            part = self._group(waiting.pop())
            if part.tokens <= limit or len(part.examples) == 1:
                yield part
                continue
            overlaps = [self._tokens(self._edges[a] & self._edges[b]) for a, b in pairwise(part.examples)]
            least = min(overlaps)
            cuts = [at + 1 for at, overlap in enumerate(overlaps) if overlap == least]
            waiting += [part.examples[start:end] for start, end in pairwise([0, *cuts, len(part.examples)])]

    def _shares(self, workers: int, limit: int) -> list[_Group]:
        shares, loads = [_Group() for _ in range(workers)], [0] * workers
        for part in sorted(self._subtrees(self._order, limit), key=self._work, reverse=True):
            after = [load + PASSES * self._added(share, part) for share, load in zip(shares, loads, strict=True)]
            worker = after.index(min(after))
            self._join(shares[worker], part)
            loads[worker] = self._work(shares[worker])
        return shares

    def _micro_batches(self, share: _Group, budget: int) -> list[list[int]]:
        mine = set(share.examples)
        examples = [example for example in self._order if example in mine]
        batches: list[_Group] = []
        for part in sorted(self._subtrees(examples, budget), key=lambda part: -part.tokens):
            roomy = [batch for batch in batches if batch.tokens + self._added(batch, part) <= budget]
            if roomy:
                self._join(min(roomy, key=lambda batch: self._added(batch, part)), part)
            else:
                batches.append(part)
        return [batch.examples for batch in batches if batch.examples]

    def micro_batches(self, rank: int, workers: int, budget: int) -> list[list[int]]:
        """One worker's, as example numbers. An example of more than `budget` tokens goes alone."""
        limits = [math.ceil(sum(self._sizes) / (workers * parts)) for parts in (FINENESS if workers > 1 else (1,))]
        options = [self._shares(workers, limit) for limit in limits]
        best = min(options, key=lambda shares: max(map(self._work, shares)))
        return self._micro_batches(best[rank], budget)
