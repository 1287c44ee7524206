"""Deals examples into groups, and gives each a partner from another conversation. Both follow from the data."""

import heapq

import numpy as np

from raykto.workers.records import Array

GROUP = 8
MOST_PER_CONVERSATION = GROUP // 2
LONG_CONVERSATION = 64  # prompts


def _room(rows: int) -> int:
    """How many rows of one conversation the groups that hold `rows` rows can take, with a partner for each."""
    whole, ragged = divmod(rows, GROUP)
    return whole * MOST_PER_CONVERSATION + (max(1, ragged // 2) if ragged else 0)


def conversation_keys(rows: Array) -> Array:
    """For rows of the index: the hash of the shortest prompt in each one's conversation."""
    prompts, prompt_of = np.unique(rows["prompt_hash"], return_inverse=True)
    # Truncation can give two conversations the same prompt, which must not be its own partner.
    of_prompt = np.full(len(prompts), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(of_prompt, prompt_of, rows["conversation"])
    lengths = np.empty(len(prompts), np.int64)
    lengths[prompt_of] = rows["prompt_length"]
    shortest_first = np.argsort(lengths, kind="stable")
    distinct, first = np.unique(of_prompt[shortest_first], return_index=True)
    keys = prompts[shortest_first[first]][distinct.searchsorted(of_prompt)]
    # A first turn that most rows have is a fixed opening, such as a worked example. The few other rows would be
    # everyone's partners, so there each prompt stands for itself.
    names, counts = np.unique(keys[prompt_of], return_counts=True)
    in_largest = keys == names[counts.argmax()]
    if in_largest.all() or (2 * counts.max() > len(rows) and in_largest.sum() > LONG_CONVERSATION):
        keys[in_largest] = prompts[in_largest]
    return keys[prompt_of]


def deal(conversations: Array, *within: Array) -> Array:
    """An order of the examples in which every GROUP consecutive ones are a group.

    Conversations come in the order of their hashes, which mixes labels and topics. `within` sorts the rows of one.
    """
    by_content = np.lexsort((*within[::-1], conversations))
    _, first, counts = np.unique(conversations[by_content], return_index=True, return_counts=True)
    next_row, left, remaining = first.tolist(), counts.tolist(), len(conversations)
    # A heap, corrected as it is read.
    largest = [(-count, conversation) for conversation, count in enumerate(left) if count > 1]
    heapq.heapify(largest)
    order: list[int] = []
    waiting: list[int] = list(range(len(left) - 1, -1, -1))  # a stack, next conversation on top
    while remaining:
        size = min(GROUP, remaining)
        taken = _take_pressing(largest, left, size, remaining)
        _fill(taken, waiting, left, size, max(1, size // 2))
        _fill(taken, waiting, left, size, size)
        for conversation, count in sorted(taken.items()):
            order += range(next_row[conversation], next_row[conversation] + count)
            next_row[conversation] += count
        remaining -= size
    return by_content[order]


def _take_pressing(largest: list[tuple[int, int]], left: list[int], size: int, remaining: int) -> dict[int, int]:
    """Start a group with rows that would otherwise crowd a later one."""
    taken: dict[int, int] = {}
    room, seen = _room(remaining - size), []
    while largest and -largest[0][0] > room and sum(taken.values()) < size:
        count, conversation = heapq.heappop(largest)
        if -count != left[conversation]:
            heapq.heappush(largest, (-left[conversation], conversation))
            continue
        # A conversation with over half of all rows cannot be kept to its share: spread it evenly.
        wanted = max(min(left[conversation] - room, MOST_PER_CONVERSATION), left[conversation] * size // remaining)
        taken[conversation] = min(wanted, size - sum(taken.values()))
        left[conversation] -= taken[conversation]
        seen.append(conversation)
    for conversation in seen:
        heapq.heappush(largest, (-left[conversation], conversation))
    return taken


def _fill(taken: dict[int, int], waiting: list[int], left: list[int], size: int, most: int) -> None:
    unfinished, space = [], size - sum(taken.values())
    while waiting and space:
        conversation = waiting.pop()
        if (count := min(left[conversation], most - taken.get(conversation, 0), space)) > 0:
            taken[conversation] = taken.get(conversation, 0) + count
            left[conversation] -= count
            space -= count
        if left[conversation]:
            unfinished.append(conversation)
    waiting += reversed(unfinished)


def partners(conversations: Array) -> Array:
    """For examples in dealt order, the position of each one's partner. Needs two distinct conversations."""
    result = np.empty(len(conversations), np.int64)
    outsiders: dict[int, Array] = {}
    for start in range(0, len(conversations), GROUP):
        group = conversations[start : start + GROUP].tolist()
        size, commonest = len(group), max(group, key=group.count)
        longest = group.count(commonest)
        if 2 * longest <= size:  # rows of a conversation are adjacent, so this rotation takes each past its own
            result[start : start + size] = [start + (at - longest) % size for at in range(size)]
            continue
        many = [start + at for at in range(size) if group[at] == commonest]
        few = [start + at for at in range(size) if group[at] != commonest]
        result[few] = many[: len(few)]
        if few:
            result[many] = np.resize(few, longest)
        else:
            if commonest not in outsiders:
                outsiders[commonest] = np.flatnonzero(conversations != np.uint64(commonest))
            result[many] = outsiders[commonest].take(many, mode="wrap")
    return result
