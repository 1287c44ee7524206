"""`raykto inspect`: the pipeline's own reading, tokenizing and truncating, in one process and without a cache."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from raykto.orchestrator.data.dataset import Data, assemble
from raykto.orchestrator.data.reading import Reading
from raykto.orchestrator.data.summary import describe, length_histogram, summarize
from raykto.orchestrator.masking import for_terminal
from raykto.orchestrator.planning.inputs import Inputs
from raykto.orchestrator.reporting.health import data_warnings
from raykto.orchestrator.request import Request
from raykto.workers.kinds import Kind
from raykto.workers.plan import select_rows
from raykto.workers.prepare.conversations import find_conversations
from raykto.workers.prepare.index import index_shard
from raykto.workers.prepare.shortening import shortener
from raykto.workers.prepare.tokenization import Tokenizer, tokenize_shard
from raykto.workers.prepare.truncation import truncate_shard
from raykto.workers.records import IGNORED, Array, Fate, Sequence, serialize
from raykto.workers.storage import Location
from raykto.workers.token_store import TokenStore

_ANSWER_KEYS = {
    1: ("completion_ids",),
    2: ("chosen_ids", "rejected_ids"),
    3: ("chosen_ids", "rejected_ids", "reference_ids"),
}


def prepare_here(inputs: Inputs, tokenizer: Tokenizer, scratch: Path) -> Data:
    config, readings, indexes = inputs.request.config, [], []
    files: list[Location] = []
    for number, source in enumerate(inputs.sources):
        readings.append(reading := Reading(source.name, source.held_out))
        for records in inputs.reader.shards(source, reading):
            tokens, rejects = tokenize_shard(records, tokenizer)
            for reject in rejects:
                reading.reject(reject, config.skip_broken_rows)
            shorten = shortener(lambda records=records: (records, tokenizer), config.max_length)  # type: ignore[misc]
            shard = truncate_shard(tokens, config.max_length, config.truncation_mode, shorten)
            (scratch / str(len(files))).write_bytes(serialize(shard))
            files.append(Location(str(scratch / str(len(files)))))
            indexes.append(index_shard(shard, find_conversations(records), number))
    return assemble(inputs.request, readings, indexes, TokenStore(files, list(map(len, indexes))))


def _sequence(data: Data, row: int) -> Sequence:
    return data.store.sequence(row, row, data.index["length"][row])


def _as_json(data: Data, rows: Array) -> dict[str, Any]:
    sequences = [_sequence(data, row) for row in rows]
    line: dict[str, Any] = {"prompt_ids": sequences[0].prompt.tolist()}
    for key, sequence in zip(_ANSWER_KEYS[len(rows)], sequences, strict=True):
        line[key] = sequence.completion.tolist()
        if sequence.prompt.tolist() != line["prompt_ids"]:
            line[key.replace("_ids", "_prompt_ids")] = sequence.prompt.tolist()
        if sequence.labels is not None:
            line["labels"] = sequence.labels.tolist()
    return line | ({"label": bool(data.index["kind"][rows[0]] != Kind.UNDESIRABLE)} if len(rows) == 1 else {})


def _highlighted(sequence: Sequence, tokenizer: Any, marks: tuple[str, str]) -> str:
    ids = sequence.tokens
    scored = np.concatenate([np.zeros(len(sequence.prompt), bool), sequence.targets != IGNORED])
    edges, parts = [0, *(np.flatnonzero(scored[1:] != scored[:-1]) + 1), len(ids)], []
    for start, end in zip(edges, edges[1:], strict=False):
        text = for_terminal(tokenizer.decode(ids[start:end]))
        text = text if len(text) <= 600 else f"{text[:290]} [...] {text[-290:]}"
        parts.append(text.join(marks) if scored[start] else text)
    return "".join(parts)


def _show(data: Data, request: Request, rows: Array, tokenizer: Any) -> None:
    summary = summarize(data, request)
    lines = [
        *describe(data, summary, request),
        *(f"warning: {text}" for text in data_warnings(request.objective, summary).values()),
    ]
    print(for_terminal("\n".join(lines)), "\n\nTokens per sequence, before truncation:", sep="")
    histogram = length_histogram(data)
    for label, count in histogram:
        print(f"{label:>10} {count:>9,} {'#' * -(-40 * count // max(count for _, count in histogram))}")
    marks = ("\x1b[1;32m", "\x1b[0m") if sys.stdout.isatty() else ("⟦", "⟧")
    print(f"\nExamples, with the {'scored tokens'.join(marks)} marked:")
    for row in rows.ravel():
        entry = data.index[row]
        notes = Kind(entry["kind"]).name.lower(), f"{entry['scored']} scored tokens", Fate(entry["fate"]).name.lower()
        print(f"\n--- {for_terminal(data.place(row))}: {', '.join(notes)}")
        print(_highlighted(_sequence(data, row), tokenizer, marks))


def inspect(request: Request, as_json: bool, examples: int) -> None:
    inputs = Inputs.find(request)
    tokenizer = Tokenizer(inputs.tokenizer)
    with tempfile.TemporaryDirectory(prefix="raykto-inspect-") as scratch:
        data = prepare_here(inputs, tokenizer, Path(scratch))
        rows = select_rows(data.index, ~data.is_held_out, request.objective)
        if as_json:
            for example in rows:
                print(json.dumps(_as_json(data, example)))
        else:
            spread = np.linspace(0, len(rows) - 1, max(0, min(examples, len(rows)))).astype(int)
            _show(data, inputs.request, rows[spread], tokenizer.backend)
