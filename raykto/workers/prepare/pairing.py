"""Deals examples into groups, and gives each a partner with another prompt. Both follow from the data alone."""

import heapq

import numpy as np

from raykto.workers.records import Array

GROUP = 8
MOST_PER_PROMPT = GROUP // 2


def _room(rows: int) -> int:
    """How many rows of one prompt the groups that hold `rows` rows can take, with a partner for each."""
    whole, ragged = divmod(rows, GROUP)
    return whole * MOST_PER_PROMPT + (max(1, ragged // 2) if ragged else 0)


def deal(prompts: Array, answers: Array) -> Array:
    """An order of the examples in which every GROUP consecutive ones are a group. The arguments are content hashes."""
    by_content = np.lexsort((answers, prompts))
    _, first, counts = np.unique(prompts[by_content], return_index=True, return_counts=True)
    next_row, left, remaining = first.tolist(), counts.tolist(), len(prompts)
    largest = [(-count, prompt) for prompt, count in enumerate(left) if count > 1]  # a heap, corrected as it is read
    heapq.heapify(largest)
    order: list[int] = []
    waiting: list[int] = list(range(len(left) - 1, -1, -1))  # a stack, next prompt on top
    while remaining:
        size = min(GROUP, remaining)
        taken = _take_pressing(largest, left, size, remaining)
        _fill(taken, waiting, left, size, max(1, size // 2))
        _fill(taken, waiting, left, size, size)
        for prompt, count in sorted(taken.items()):
            order += range(next_row[prompt], next_row[prompt] + count)
            next_row[prompt] += count
        remaining -= size
    return by_content[order]


def _take_pressing(largest: list[tuple[int, int]], left: list[int], size: int, remaining: int) -> dict[int, int]:
    """Start a group with rows that would otherwise crowd a later one."""
    taken: dict[int, int] = {}
    room, seen = _room(remaining - size), []
    while largest and -largest[0][0] > room and sum(taken.values()) < size:
        count, prompt = heapq.heappop(largest)
        if -count != left[prompt]:
            heapq.heappush(largest, (-left[prompt], prompt))
            continue
        # A prompt with over half of all rows cannot be kept to its share: spread it evenly.
        wanted = max(min(left[prompt] - room, MOST_PER_PROMPT), left[prompt] * size // remaining)
        taken[prompt] = min(wanted, size - sum(taken.values()))
        left[prompt] -= taken[prompt]
        seen.append(prompt)
    for prompt in seen:
        heapq.heappush(largest, (-left[prompt], prompt))
    return taken


def _fill(taken: dict[int, int], waiting: list[int], left: list[int], size: int, most: int) -> None:
    unfinished, space = [], size - sum(taken.values())
    while waiting and space:
        prompt = waiting.pop()
        if (count := min(left[prompt], most - taken.get(prompt, 0), space)) > 0:
            taken[prompt] = taken.get(prompt, 0) + count
            left[prompt] -= count
            space -= count
        if left[prompt]:
            unfinished.append(prompt)
    waiting += reversed(unfinished)


def partners(prompts: Array) -> Array:
    """For examples in dealt order, the position of each one's partner. Needs two distinct prompts."""
    result = np.empty(len(prompts), np.int64)
    outsiders: dict[int, Array] = {}
    for start in range(0, len(prompts), GROUP):
        group = prompts[start : start + GROUP].tolist()
        size, commonest = len(group), max(group, key=group.count)
        longest = group.count(commonest)
        if 2 * longest <= size:  # rows of a prompt are adjacent, so this rotation takes each past its own
            result[start : start + size] = [start + (at - longest) % size for at in range(size)]
            continue
        many = [start + at for at in range(size) if group[at] == commonest]
        few = [start + at for at in range(size) if group[at] != commonest]
        result[few] = many[: len(few)]
        if few:
            result[many] = np.resize(few, longest)
        else:
            if commonest not in outsiders:
                outsiders[commonest] = np.flatnonzero(prompts != np.uint64(commonest))
            result[many] = outsiders[commonest].take(many, mode="wrap")
    return result
