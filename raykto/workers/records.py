"""What the stages hand each other."""

import hashlib
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array = NDArray[Any]
Message = dict[str, Any]
Text = str | list[Message]
IGNORED = -100


class Fate(IntEnum):
    """What truncation did to a row."""

    WHOLE = 0
    CUT = 1
    DROPPED = 2
    BLANK = 3


class Form(IntEnum):
    """How a row's text became tokens."""

    MESSAGES = 0
    WRAPPED = 1  # plain strings, made into a user and an assistant turn
    RAW = 2
    TOKENS = 3


@dataclass
class Record:
    """One row of the user's data, in whatever layout it came."""

    prompt: Text = ""
    answers: list[tuple[int, Text]] = field(default_factory=list)  # each with its Kind
    system: str | None = None  # only beside a plain prompt
    tools: list[Any] | None = None
    template_args: dict[str, Any] | None = None
    transcript: bool = False  # prompt and answer were cut out of one whole
    tokens: tuple[list[int], list[int]] | None = None  # ids and labels of tokenized input


class Reject(TypedDict):
    """A broken row."""

    line: int
    id: str | None
    reason: str
    row: Any  # as it was given


@dataclass(frozen=True)
class Sequence:
    """Tokens to score. `labels`, where given, is the completion with IGNORED at tokens that do not count."""

    prompt: Array
    completion: Array
    labels: Array | None = None

    def __len__(self) -> int:
        return len(self.prompt) + len(self.completion)

    @property
    def tokens(self) -> Array:
        return np.concatenate([self.prompt, self.completion], dtype=np.int32)

    @property
    def targets(self) -> Array:
        return self.completion if self.labels is None else self.labels


# `group` hashes what must stay on one side of a split: the group column, or else the prompt.
_ORIGIN = [("line", pa.int64()), ("id", pa.string()), ("group", pa.uint64())]
_TOKENS = [(name, pa.list_(pa.int32())) for name in ("prompt_ids", "completion_ids", "labels")]

RECORDS = pa.schema([*_ORIGIN, ("record", pa.large_string())])  # a Record as JSON, so Arrow infers no types

# One row per answer. `record` is the position in the RECORDS shard.
_NOTES = [("form", pa.int8()), ("boundary_moved", pa.bool_()), ("tools_unused", pa.bool_())]
_ANSWER = [*_ORIGIN, ("record", pa.int32()), ("kind", pa.int8()), *_NOTES]
TOKENIZED = pa.schema([*_ANSWER, *_TOKENS])

# `completion_ids` may run on past `length`: as another row's partner, a cut answer can have more room.
TRUNCATED = pa.schema(
    [
        *_ANSWER,
        *_TOKENS,
        ("fate", pa.int8()),
        *((name, pa.int32()) for name in ("full_length", "prompt_length", "length", "stored_length", "scored")),
        *((name, pa.uint64()) for name in ("full_prompt_hash", "full_answer_hash", "prompt_hash", "answer_hash")),
    ]
)

# One row per record, in the order of its RECORDS shard. See `prepare.conversations`.
CONVERSATIONS = pa.schema([(name, pa.uint64()) for name in ("system", "conversation", "branch")])

SCORES = pa.schema([("key", pa.binary(16)), ("logp", pa.float64())])


def hash64(content: bytes | Array) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")  # type: ignore[arg-type]


def shared_length(first: Array, second: Array) -> int:
    """How many tokens the two have in common from their start."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def token_column(rows: list[Array | None]) -> pa.Array:
    offsets = np.cumsum([0, *(0 if row is None else len(row) for row in rows)], dtype=np.int32)
    values = np.concatenate([np.empty(0, np.int32), *(row for row in rows if row is not None)])
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array([row is None for row in rows], pa.bool_()))


class TokenColumn:
    """Rows of a token column as NumPy views."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        self._values, self._offsets = array.values.to_numpy(), array.offsets.to_numpy()

    def __getitem__(self, row: int) -> Array:
        return self._values[self._offsets[row] : self._offsets[row + 1]]


def serialize(table: pa.Table, compression: str | None = None) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table)
    return sink.getvalue()


def deserialize(source: Any) -> pa.Table:
    return pa.ipc.open_file(source).read_all()
