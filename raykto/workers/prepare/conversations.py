"""Which conversation a record belongs to: that of all records with the same tokens through the first user turn.

The same turns, tools and template arguments make the same tokens, so this reads records and needs no tokenizer.
It decides only what is dealt together. What is computed once is found from token ids, step by step.
"""

import json
import re
import zlib
from typing import Any

import pyarrow as pa

from raykto.workers.prepare.tokenization import context_turns, read_records
from raykto.workers.records import CONVERSATIONS, Message, Record, hash64

BRANCH_TURNS = 8  # one byte each
# Where the assistant starts to speak in a transcript, or in text that a chat template has already rendered.
_ANSWER_STARTS = re.compile(r"\n(Assistant|AI):|[>|](assistant|model)[\n<|]|\[/INST\]")


def _turns(record: Record) -> list[Message]:
    turns = context_turns(record)
    if isinstance(record.prompt, str) and (answer := _ANSWER_STARTS.search(record.prompt)):
        return [*turns[:-1], turns[-1] | {"content": record.prompt[: answer.start()]}]
    return turns


def _hash(*parts: Any) -> int:
    return hash64(json.dumps(parts, sort_keys=True).encode())


def _branch(later_turns: list[Message]) -> int:
    """Sorting by this walks a conversation's regenerated and edited turns depth-first."""
    digits = bytes(1 + zlib.crc32(str(turn.get("content")).encode()) % 255 for turn in later_turns[:BRANCH_TURNS])
    return int.from_bytes(digits.ljust(BRANCH_TURNS, b"\0"), "big")


def _place(record: Record) -> tuple[int, int, int]:
    turns = _turns(record)
    first = next((at for at, turn in enumerate(turns) if turn["role"] == "user"), len(turns))
    system = _hash(turns[:first], record.tools, record.template_args)
    opening = turns[first : first + 1]
    if not record.prompt:  # plain text and token ids have no turns
        return system, _hash(record.answers, record.tokens), 0
    return system, _hash(system, opening), _branch(turns[first + 1 :])


def find_conversations(records: pa.Table) -> pa.Table:
    """Turn a RECORDS shard into a CONVERSATIONS one."""
    places = [_place(record) for record in read_records(records)]
    return pa.table(list(zip(*places, strict=True)), schema=CONVERSATIONS)
