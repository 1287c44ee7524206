"""The files of an output folder, other than the model and the checkpoints. All that is written here is masked."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from raykto.orchestrator.data.written import is_run_file
from raykto.orchestrator.masking import masked
from raykto.orchestrator.places import OUTPUT_FILES
from raykto.orchestrator.reporting.result import Result
from raykto.orchestrator.request import Settings
from raykto.workers.errors import UsageError
from raykto.workers.reference.scorer import Engine
from raykto.workers.storage import Location
from raykto.workers.training.metrics import Metrics

FORMAT = 1
REMOTE_REWRITE = 10  # seconds; an object cannot be appended to


class Claim(TypedDict):
    """`run.json`: what a rerun is checked against."""

    uid: str
    settings: Settings
    defaulted: NotRequired[list[str]]
    contents: dict[str, str]
    engine: NotRequired[Engine]


def differences(claim: Claim, settings: Settings, contents: dict[str, str]) -> list[str]:
    """In words, between an earlier run and a job."""
    was, now = masked(claim["settings"]), masked(settings)
    options = [name for name in now if was.get(name, now[name]) != now[name]]
    files = [name for name, digest in contents.items() if claim["contents"][name] != digest]
    return [
        *(f"{name} was {was[name]} and is now {now[name]}" for name in options),
        *(f"{name} has other content" for name in files if name != "reference.model" or "model" not in files),
    ]


def _as_lines(rows: Sequence[Mapping[str, Any]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in masked(rows)).encode()


class MetricsFile:
    """A JSONL file that is written as the run goes."""

    def __init__(self, output: "Output", name: str) -> None:
        self._output, self._name = output, name
        self._file = output.folder / name
        self.rows: list[Metrics] = []
        self._written_at, self._pending = 0.0, False

    def load(self) -> list[Metrics]:
        return [json.loads(line) for line in self._file.read().splitlines()] if self._file.exists() else []

    def reset(self, rows: list[Metrics]) -> None:
        self.rows = list(rows)
        self._pending = bool(rows) or self._file.exists()
        self.flush()

    def append(self, row: Metrics) -> None:
        self.rows.append(row)
        if self._file.is_local:
            with Path(self._file.path).open("ab") as stream:
                stream.write(_as_lines([row]))
            return
        self._pending = True
        if time.monotonic() - self._written_at > REMOTE_REWRITE:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            self._output.write_lines(self._name, self.rows)
            self._pending, self._written_at = False, time.monotonic()


class Output:
    def __init__(self, folder: Location, require_lock: Callable[[], None] = lambda: None) -> None:
        self.folder, self._require_lock = folder, require_lock
        self.steps = MetricsFile(self, "metrics.jsonl")
        self.evaluations = MetricsFile(self, "eval.jsonl")

    def _read(self, name: str) -> Any:
        file = self.folder / name
        if not file.exists():
            return None
        try:
            content = json.loads(file.read())
            is_newer = content["format"] > FORMAT
        except (ValueError, KeyError, TypeError):
            is_newer = False
        if not is_run_file(file):
            raise UsageError(f"{file} is not raykto's{', or is from a newer one' * is_newer}. Give another --output.")
        if is_newer:
            raise UsageError(f"{self.folder} was written by a newer raykto.")
        return content

    def read_claim(self) -> Claim | None:
        return self._read("run.json")

    def read_result(self) -> Result | None:
        return self._read("result.json")

    def _write(self, name: str, content: bytes) -> None:
        self._require_lock()
        (self.folder / name).write(content)

    def write_json(self, name: str, content: Claim | Result) -> None:
        self._write(name, json.dumps({"format": FORMAT} | masked(content), indent=2).encode() + b"\n")

    def write_lines(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        self._write(name, _as_lines(rows))

    def write_document(self, name: str, text: str) -> None:
        """For YAML, HTML or Markdown, whose values were masked before they were quoted."""
        self._write(name, text.encode())

    def clear_for_attempt(self) -> None:
        self._require_lock()
        self.folder.delete_partials([*OUTPUT_FILES, "ray-train"])
        (self.folder / "result.json").delete()

    def earlier_run(self, settings: Settings, contents: dict[str, str]) -> Claim | None:
        """The claim, if this same run has been here before. Anything else in the way is refused."""
        claim = self.read_claim()
        if claim is None:
            # A job that failed before it claimed the folder leaves its result.json.
            unused = {"result.json"} if settings["skip_broken_rows"] else {"result.json", "rejects.jsonl"}
            taken = [name for name in OUTPUT_FILES if name not in unused and (self.folder / name).exists()]
            if taken:
                raise UsageError(
                    f"{self.folder} already holds `{taken[0]}`, which a run would replace. Give another --output."
                )
        elif changes := differences(claim, settings, contents):
            raise UsageError(f"{self.folder} holds another run: {'; '.join(changes)}. Give another --output.")
        return claim
