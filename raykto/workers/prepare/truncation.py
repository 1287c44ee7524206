"""Fits tokenized rows to `max_length`. Nothing after this cuts a token."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from raykto.workers.config import TruncationMode
from raykto.workers.prepare.tokenization import EMPTY, from_labels, sequence_columns
from raykto.workers.records import IGNORED, TRUNCATED, Fate, Sequence, TokenColumn, hash64

Shorten = Callable[[int], list[Sequence] | None]


def _keep_end(sequence: Sequence, max_length: int) -> Sequence:
    labels = np.concatenate([np.full_like(sequence.prompt, IGNORED), sequence.targets])
    return from_labels(sequence.tokens[-max_length:], labels[-max_length:])


def truncate(sequence: Sequence, max_length: int, mode: TruncationMode) -> tuple[Sequence, int]:
    """The row to store, and how many of its completion tokens are its own to score; 0 drops it."""
    if len(sequence) > max_length and mode == "keep_end":
        sequence = _keep_end(sequence, max_length)
    length = min(len(sequence.completion), max_length - len(sequence.prompt))
    if length <= 0 or (len(sequence) > max_length and mode == "drop"):
        return Sequence(EMPTY, EMPTY), 0
    labels = None if sequence.labels is None else sequence.labels[: max_length - 1]
    return Sequence(sequence.prompt, sequence.completion[: max_length - 1], labels), length


def _answer_hash(sequence: Sequence, length: int) -> int:
    mask = b"" if sequence.labels is None else sequence.labels[:length].tobytes()
    return hash64(sequence.completion[:length].tobytes() + mask)


def truncate_shard(shard: pa.Table, max_length: int, mode: TruncationMode, shorten: Shorten) -> pa.Table:
    """Turn a TOKENIZED shard into a TRUNCATED one. Dropped rows stay, without tokens, to be counted."""
    prompts, completions, labels = (TokenColumn(shard[name]) for name in ("prompt_ids", "completion_ids", "labels"))
    full = [Sequence(prompts[at], completions[at], labels[at] if len(labels[at]) else None) for at in range(len(shard))]
    fitted = list(full)
    if mode == "keep_completion":
        records = shard["record"].to_numpy()
        for record in {int(records[at]) for at, sequence in enumerate(full) if len(sequence) > max_length}:
            if shorter := shorten(record):
                first = int(records.searchsorted(record))
                fitted[first : first + len(shorter)] = shorter
    stored, rows = [], []
    for original, candidate in zip(full, fitted, strict=True):
        sequence, length = truncate(candidate, max_length, mode)
        if not length:
            fate = Fate.DROPPED if len(original.completion) else Fate.BLANK
        else:
            fate = Fate.CUT if len(sequence.prompt) + length < len(original) else Fate.WHOLE
        hashes = hash64(original.prompt), _answer_hash(original, len(original.completion))
        kept_hashes = hashes if fate == Fate.WHOLE else (hash64(sequence.prompt), _answer_hash(sequence, length))
        scored = length if sequence.labels is None else int((sequence.labels[:length] != IGNORED).sum())
        sizes = len(original), len(sequence.prompt), length, len(sequence.completion), scored
        stored.append(sequence)
        rows.append((fate, *sizes, *hashes, *kept_hashes))
    columns = {name: shard[name] for name in shard.column_names} | sequence_columns(stored)
    added = TRUNCATED.names[TRUNCATED.names.index("fate") :]
    columns |= {name: [row[at] for row in rows] for at, name in enumerate(added)}
    return pa.table(columns, schema=TRUNCATED)
