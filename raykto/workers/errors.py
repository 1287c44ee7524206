"""Failures that are reported as one message, without a traceback."""

import re

# Triton's "OutOfMemoryError: out of resource" is about a kernel's tiles, and no free memory would mend it.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|low on memory|can't allocate memory|ALLOC_FAILED|bad_alloc|MemoryError(?!: out of resource)",
    re.IGNORECASE,
)


def excerpt(text: str, length: int) -> str:
    """The start of a text, for a message. A URI is not cut in two, since half a password could no longer be masked."""
    return text if len(text) <= length else re.sub(r"(?<=://)\S*$", "", text[:length])


def is_out_of_memory(description: str) -> bool:
    """By an error's type and message as text, since compilers and Ray wrap errors in their own."""
    return bool(_OUT_OF_MEMORY.search(description))


class UsageError(Exception):
    """The user's mistake: exit status 2."""


class RunError(Exception):
    """A run that cannot go on, and that a restart would not mend: exit status 1."""


class BrokenRow(Exception):
    """One row cannot be used. Whoever catches this knows its file and line."""

    def __init__(self, reason: str, row: object = None) -> None:
        super().__init__(reason)
        self.reason, self.row = reason, row


class ReferenceMismatch(RunError):
    """Reference scores do not come from the weights that they should."""


class LeaseLost(RunError):
    """Another job has taken the output, whose name is the argument."""

    def __str__(self) -> str:
        return f"Another job has taken over {self.args[0]}, so this one has stopped and writes nothing more there."


class Diverged(RunError):
    """`NonFinite`, in words."""


class NonFinite(RunError):
    """A step's loss or gradient is NaN or infinite. `rows` are positions in the prepared data."""

    def __init__(self, step: int, rows: list[int]) -> None:
        super().__init__(step, rows)
        self.step, self.rows = step, rows
