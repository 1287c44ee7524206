"""One run across its restarts: its claim on an output folder, its result and its status."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from raykto.orchestrator import lineage
from raykto.orchestrator.data import Data
from raykto.orchestrator.health import data_warnings
from raykto.orchestrator.inputs import Inputs
from raykto.orchestrator.job_config import Request
from raykto.orchestrator.logs import log, redact
from raykto.orchestrator.output import Output, as_lines
from raykto.orchestrator.publisher import Publisher
from raykto.orchestrator.tracking import tracking_uri
from raykto.workers.storage import Location


class Run:
    def __init__(self, inputs: Inputs, request: Request, folder: Location, parent: "Run | None" = None) -> None:
        self.inputs, self.request, self.output, self.parent = inputs, request, Output(folder), parent
        self.label = f"{folder.name} " if parent else ""
        self._state = self.output.earlier_run(request.settings(), inputs.contents) or {}
        earlier, swept = self.output.read("result.json") or {}, request.config.sweep.lists
        self.succeeded = earlier.get("status") == "succeeded" and earlier.get("sweep", {}) == swept
        self.result: dict[str, Any] = earlier if self.succeeded else _empty_result(folder, earlier)
        self.result |= {"sweep": swept} if swept else {}
        self.trials: list[Run] = []
        self.has_begun = self._ended = False

    @property
    def engine(self) -> Any:
        """The engine whose scores this run, or one of its trials, has already trained on."""
        return next((run._state["engine"] for run in (self, *self.trials) if "engine" in run._state), None)

    def pin_engine(self) -> None:
        if "engine" not in self._state and (engine := self.result["stages"]["reference"].get("engine")):
            self._state["engine"] = engine
            self.output.write("run.json", self._state)

    @cached_property
    def publisher(self) -> Publisher:
        parent = self.parent.publisher if self.parent else None
        return Publisher(self.inputs, self.request, self.output, self._state["uid"], parent)

    @contextmanager
    def stage(self, name: str) -> Iterator[dict[str, Any]]:
        started, figures = time.monotonic(), self.result["stages"][name]
        try:
            yield figures
        finally:
            figures["seconds"] = round(figures["seconds"] + time.monotonic() - started, 2)

    def begin(self, data: Data, rows: dict[str, Any]) -> None:
        """Claim the output. Up to here a refusal leaves nothing behind, so the corrected command can use it."""
        folder = self.output.folder
        if not self._state:
            self._state = {"uid": uuid.uuid4().hex, "settings": self.request.settings()}
            self._state["defaulted"] = self.request.defaulted()
            self._state["contents"] = self.inputs.contents
            self.output.write("run.json", self._state)
        folder.delete_partials()
        (folder / "result.json").delete()
        (folder / "config.yaml").write(lineage.config_file(self.request, self.inputs).encode())
        if not self.parent and (rejects := data.rejects()):
            (folder / "rejects.jsonl").write(
                as_lines([{**reject, "source": redact(str(reject["source"]))} for reject in rejects])
            )
            log.info("Broken rows are in %s.", folder / "rejects.jsonl")
        self.result["rows"], self._ended = rows, False
        self.publisher.opening()
        self.has_begun = True
        self.warn(data_warnings(self.request.objective, rows), quietly=bool(self.parent))

    def warn(self, warnings: dict[str, str], quietly: bool = False) -> None:
        """Each kind of warning is given once."""
        if new := {name: text for name, text in warnings.items() if name not in self.result["warnings"]}:
            self.result["warnings"] |= new
            self.publisher.warnings(self.result["warnings"])
            for text in () if quietly else new.values():
                log.warning("%s%s", self.label, text)

    def mark_stopped(self) -> None:
        """Quick, for a signal handler; `end` completes it."""
        for run in (self, *self.trials):
            if not (run.succeeded or run._ended) and (run is self or run.has_begun):
                run._save("stopped")
                if run.has_begun:
                    run.publisher.outcome(run.result)

    def _save(self, status: str) -> None:
        self.result["status"], self.succeeded = status, status == "succeeded"
        if self.has_begun:
            self.result["mlflow_run_id"] = self.publisher.tracker.run_id or self.result["mlflow_run_id"]
        self.output.write("result.json", self.result)

    def end(self, status: str, error: BaseException | None = None) -> None:
        """Record the outcome on disk and queue it for MLflow; `deliver` then waits for MLflow."""
        if self._ended or self.succeeded:
            return
        self._ended, self.result["status"] = True, status
        self.result |= {"error": str(error) or type(error).__name__} if error and status == "failed" else {}
        with suppress(*([OSError] if error else [])):  # a full disk must not hide the first error
            self.output.steps.flush()
            self.output.evaluations.flush()
            self._save(status)
        if self.has_begun:
            self.publisher.outcome(self.result)

    def deliver(self) -> None:
        """What MLflow cannot take now is sent when the same command runs again."""
        store = redact(tracking_uri(self.request.config.mlflow))
        if not self.has_begun:
            if not self.succeeded or self.result.get("delivered_to") == store:
                return
            self.publisher.all_again(self.result)
        tracker = self.publisher.tracker
        self.result["delivered_to"] = store if tracker.flush() else None
        self.result["mlflow_run_id"] = tracker.run_id or self.result["mlflow_run_id"]
        if not self.result["delivered_to"]:
            log.warning("MLflow does not have all records yet. Run the same command again to send them.")
        with suppress(OSError):
            self.output.write("result.json", self.result)


def _empty_result(folder: Location, earlier: dict[str, Any]) -> dict[str, Any]:
    cached_stages = {name: {"seconds": 0.0, "cached": False} for name in ("prepare", "reference")}
    return {
        "status": "failed",
        "steps": earlier.get("steps", 0),
        "mlflow_run_id": earlier.get("mlflow_run_id"),
        "output": str(folder),
        "rows": {"read": 0, "kept": 0},
        "warnings": {},
        "stages": cached_stages | {"train": {"seconds": 0.0}},
    }
