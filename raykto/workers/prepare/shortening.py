"""The `keep_completion` mode: shorten the prompt as text, so that the template around it stays whole."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import pyarrow as pa

from raykto.workers.errors import BrokenRow
from raykto.workers.prepare.tokenization import Tokenizer, read_records
from raykto.workers.prepare.truncation import Shorten
from raykto.workers.records import Form, Message, Record, Sequence


def _without_oldest(turns: list[Message]) -> list[list[Message]]:
    """The conversation with ever fewer exchanges, always with its system turns."""
    opening = next((at for at, message in enumerate(turns) if message["role"] not in ("system", "developer")), 0)
    starts = [at for at in range(opening + 1, len(turns)) if turns[at]["role"] == "user"]
    return [turns, *(turns[:opening] + turns[start:] for start in starts)]


def _tails(record: Record, size: int) -> Record:
    """Keep the last `size` characters of each text, which takes from the longest first."""
    if isinstance(record.prompt, str):
        return replace(record, prompt=record.prompt[-size:], system=record.system and record.system[-size:])
    return replace(record, prompt=[{**message, "content": message["content"][-size:]} for message in record.prompt])


def _search(count: int, attempt: Callable[[int], list[Sequence] | None]) -> list[Sequence] | None:
    """The first attempt that fits, where later ones are shorter."""
    low, high, best = 0, count, None
    while low < high:
        middle = (low + high) // 2
        if found := attempt(middle):
            high, best = middle, found
        else:
            low = middle + 1
    return best


def _fit(record: Record, tokenizer: Tokenizer, fits: Callable[[Sequence], bool]) -> list[Sequence] | None:
    def attempt(candidate: Record) -> list[Sequence] | None:
        [answers] = tokenizer.tokenize([candidate])
        if isinstance(answers, BrokenRow) or not all(fits(answer.sequence) for answer in answers):
            return None
        return [answer.sequence for answer in answers]

    if isinstance(record.prompt, str):
        longest = max(len(record.prompt), len(record.system or ""))
    else:
        options = _without_oldest(record.prompt)
        if found := _search(len(options), lambda at: attempt(replace(record, prompt=options[at]))):
            return found
        record, longest = replace(record, prompt=options[-1]), max(len(message["content"]) for message in options[-1])
    return _search(longest, lambda less: attempt(_tails(record, longest - less)))


def shorten(record: Record, tokenizer: Tokenizer, max_length: int) -> list[Sequence] | None:
    """A record's answers behind one prompt that leaves them room, or else takes at most half of `max_length`."""
    if tokenizer.form(record) == Form.RAW:
        record = replace(record, transcript=True)  # stays raw text, also once its markers are cut off
    return _fit(record, tokenizer, lambda sequence: len(sequence) <= max_length) or _fit(
        record, tokenizer, lambda sequence: len(sequence.prompt) <= max_length // 2
    )


def shortener(load: Callable[[], tuple[pa.Table, Tokenizer]], max_length: int) -> Shorten:
    """Shortens a shard's records by position. Its RECORDS and the tokenizer are loaded only if one is too long."""
    loaded = cache(load)

    def by_position(position: int) -> list[Sequence] | None:
        records, tokenizer = loaded()
        return shorten(read_records(records.slice(position, 1))[0], tokenizer, max_length)

    return by_position
