"""An output folder and its MLflow run, across restarts: a trial's, or the overview of a sweep."""

import uuid
from contextlib import suppress
from functools import cached_property

from raykto.orchestrator.data.summary import RowCounts
from raykto.orchestrator.logs import log
from raykto.orchestrator.masking import masked
from raykto.orchestrator.planning.inputs import Inputs
from raykto.orchestrator.reporting import lineage
from raykto.orchestrator.reporting.health import data_warnings
from raykto.orchestrator.reporting.publisher import Publisher
from raykto.orchestrator.reporting.result import Result, Stage, Status
from raykto.orchestrator.reporting.stores import tracking_uri
from raykto.orchestrator.request import Request
from raykto.orchestrator.run.output import Claim, Output
from raykto.workers.reference.scorer import Engine


def _new_result(output: Output, earlier: Result) -> Result:
    stages = {name: Stage(seconds=0.0, cached=False) for name in ("prepare", "reference")}
    return Result(
        status="failed",
        steps=earlier.get("steps", 0),
        mlflow_run_id=earlier.get("mlflow_run_id"),
        output=str(output.folder),
        rows=RowCounts(read=0, kept=0),
        warnings={},
        stages=stages | {"train": Stage(seconds=0.0)},
    )


class Record:
    def __init__(self, inputs: Inputs, request: Request, output: Output, sweep: "Record | None" = None) -> None:
        self.inputs, self.request, self.output, self.sweep = inputs, request, output, sweep
        self.label = f"{output.folder.name} " if sweep else ""
        self._claim = output.earlier_run(request.settings(), inputs.contents)
        self.has_begun = self._has_ended = False
        self.result = output.read_result() or Result()
        lists = request.config.sweep.lists
        self.succeeded = self.result.get("status") == "succeeded" and self.result.get("sweep", {}) == lists
        if not self.succeeded:
            self.result = _new_result(output, self.result)
            if lists:
                self.result["sweep"] = lists

    @property
    def engine(self) -> Engine | None:
        """Whose scores this has trained on."""
        return self._claim.get("engine") if self._claim else None

    def pin_engine(self, engine: Engine) -> None:
        if self._claim and not self.engine:
            self._claim["engine"] = engine
            self.output.write_json("run.json", self._claim)

    @cached_property
    def publisher(self) -> Publisher:
        assert self._claim
        sweep = self.sweep.publisher if self.sweep else None
        return Publisher(self.inputs, self.request, self.output.folder, self._claim["uid"], sweep)

    def begin(self, rows: RowCounts) -> None:
        """Claim the output. Up to here a refusal leaves nothing behind, so the corrected command can use it."""
        request = self.request
        if not self._claim:
            self._claim = Claim(
                uid=uuid.uuid4().hex,
                settings=request.settings(),
                defaulted=request.defaulted(),
                contents=self.inputs.contents,
            )
            self.output.write_json("run.json", self._claim)
        self.output.clear_for_attempt()
        self.output.write_document("config.yaml", lineage.config_file(request, self.inputs))
        self.result["rows"] = rows
        self.publisher.opening()
        self.has_begun, self._has_ended = True, False
        self.warn(data_warnings(request.objective, rows), quietly=bool(self.sweep))

    def warn(self, warnings: dict[str, str], quietly: bool = False) -> None:
        """Each kind of warning is given once."""
        new = {name: text for name, text in warnings.items() if name not in self.result["warnings"]}
        if new:
            self.result["warnings"] |= new
            self.publisher.warnings(self.result["warnings"])
        for text in () if quietly else new.values():
            log.warning("%s%s", self.label, text)

    def save(self) -> None:
        self.output.write_json("result.json", self.result)

    def _conclude(self, status: Status) -> None:
        self.result["status"] = status
        self.succeeded = status == "succeeded"
        if self.has_begun:
            self.result["mlflow_run_id"] = self.publisher.tracker.run_id or self.result["mlflow_run_id"]
            self.publisher.outcome(self.result)

    def mark_stopped(self) -> None:
        """Quick, for a signal handler; `end` completes it."""
        if not (self.succeeded or self._has_ended):
            self._conclude("stopped")
            self.save()

    def end(self, status: Status, error: BaseException | None = None) -> None:
        """Record the outcome on disk and queue it for MLflow; `deliver` then waits for MLflow."""
        if self._has_ended or self.succeeded:
            return
        self._has_ended = True
        if error and status == "failed":
            self.result["error"] = str(error) or type(error).__name__
        self._conclude(status)
        with suppress(*([OSError] if error else [])):  # a full disk must not hide the first error
            self.output.steps.flush()
            self.output.evaluations.flush()
            self.save()

    def deliver(self) -> None:
        """What MLflow cannot take now is sent when the same command runs again."""
        store = masked(tracking_uri(self.request.config.mlflow))
        if not self.has_begun:
            if not self.succeeded or self.result.get("delivered_to") == store:
                return
            self.publisher.opening()
            self.publisher.history(self.output.steps.load() + self.output.evaluations.load())
            self.publisher.warnings(self.result["warnings"])
            self.publisher.outcome(self.result)
        tracker = self.publisher.tracker
        self.result["delivered_to"] = store if tracker.flush() else None
        self.result["mlflow_run_id"] = tracker.run_id or self.result["mlflow_run_id"]
        if not self.result["delivered_to"]:
            log.warning("MLflow does not have all records yet. Run the same command again to send them.")
        with suppress(OSError):
            self.save()
