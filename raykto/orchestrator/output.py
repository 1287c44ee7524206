"""The files of a run's output folder, other than the model and the checkpoints."""

import json
import time
from pathlib import Path
from typing import Any

from raykto.orchestrator.logs import redacted
from raykto.workers.errors import UsageError
from raykto.workers.storage import Location

FORMAT = 1
REMOTE_REWRITE = 10  # seconds; an object cannot be appended to
_OURS = ("model", "best_model", "checkpoints", "metrics.jsonl", "eval.jsonl", "config.yaml", "report.html", "trials")


def as_lines(rows: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def differences(stored: dict[str, Any], settings: dict[str, Any], contents: dict[str, Any]) -> list[str]:
    """In words, between a `run.json` and a job."""
    was, now = stored["settings"], redacted(settings)
    options = [name for name in now if was.get(name, now[name]) != now[name]]
    files = [name for name, digest in contents.items() if stored["contents"][name] != digest]
    return [
        *(f"{name} was {was[name]} and is now {now[name]}" for name in options),
        *(f"{name} has other content" for name in files if name != "reference.model" or "model" not in files),
    ]


class Lines:
    """A JSONL file that is written as the run goes."""

    def __init__(self, file: Location) -> None:
        self._file, self._written = file, 0.0
        self.rows: list[dict[str, Any]] = []
        self._pending = False

    def load(self) -> None:
        self.rows = [json.loads(line) for line in self._file.read().splitlines()] if self._file.exists() else []

    def reset(self, rows: list[dict[str, Any]]) -> None:
        self.rows, self._pending = list(rows), bool(rows) or self._file.exists()
        self.flush()

    def append(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        if self._file.is_local:
            with Path(self._file.path).open("ab") as stream:
                stream.write(as_lines([row]))
            return
        self._pending = True
        if time.monotonic() - self._written > REMOTE_REWRITE:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            self._file.write(as_lines(self.rows))
            self._pending, self._written = False, time.monotonic()


class Output:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.steps, self.evaluations = Lines(folder / "metrics.jsonl"), Lines(folder / "eval.jsonl")

    def read(self, name: str) -> dict[str, Any] | None:
        if not (self.folder / name).exists():
            return None
        try:
            content: dict[str, Any] = json.loads((self.folder / name).read())
            newer = content["format"] > FORMAT
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{self.folder / name} is not raykto's. Give another --output.") from None
        if newer:
            raise UsageError(f"{self.folder} was written by a newer raykto.")
        return content

    def write(self, name: str, content: dict[str, Any]) -> None:
        (self.folder / name).write(json.dumps({"format": FORMAT} | redacted(content), indent=2).encode() + b"\n")

    def earlier_run(self, settings: dict[str, Any], contents: dict[str, Any]) -> dict[str, Any] | None:
        """`run.json`, if this same run has been here before. Anything else in the way is refused."""
        if (earlier := self.read("run.json")) is None:
            if taken := [name for name in _OURS if (self.folder / name).exists()]:
                raise UsageError(
                    f"{self.folder} already holds `{taken[0]}`, which a run would replace. Give another --output."
                )
            return None
        if changes := differences(earlier, settings, contents):
            raise UsageError(f"{self.folder} holds another run: {'; '.join(changes)}. Give another --output.")
        return earlier
