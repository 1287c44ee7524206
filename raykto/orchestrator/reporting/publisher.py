"""What a run shows in MLflow. Users' text goes there from this file alone."""

import time
from collections.abc import Mapping
from typing import Any

import psutil

from raykto.orchestrator.planning.inputs import Inputs
from raykto.orchestrator.reporting import lineage
from raykto.orchestrator.reporting.result import Hardware, Result
from raykto.orchestrator.reporting.stores import logs_text
from raykto.orchestrator.reporting.tracking import Tracker
from raykto.orchestrator.request import Request, Settings
from raykto.workers.objectives.base import Objective
from raykto.workers.storage import Location
from raykto.workers.training.metrics import Metrics

SYSTEM_METRICS_EVERY = 10  # seconds
MOST_DATASETS = 50  # for training, and as many for evaluation
_BY_CONTENT = ("model", "data", "eval_data")  # a rerun may move these, and not change them


def _resolved(values: Mapping[str, Any]) -> Settings:
    return {f"resolved.{name}": value for name, value in values.items()}


class Publisher:
    """MLflow refuses to change a parameter. What a later attempt may change is a tag until the run has succeeded."""

    def __init__(self, inputs: Inputs, request: Request, folder: Location, uid: str, sweep: "Publisher | None") -> None:
        self._inputs, self._request, self._folder = inputs, request, folder
        config = request.config.mlflow
        self._with_text = logs_text(config)
        self._sampled_at = float("-inf")
        name = folder.name if sweep else config.run_name or folder.name
        self.tracker: Tracker = Tracker(config, uid, name, sweep.tracker if sweep else None)

    def _settings(self) -> Settings:
        settings = self._request.settings(free_too=True)
        return settings if self._with_text else lineage.without_text(settings)

    def _attempt(self, settings: Settings) -> None:
        self.tracker.tags({f"attempt.{name}": value for name, value in settings.items()})

    def opening(self) -> None:
        settings, fixed = self._settings(), {*self._request.settings(), *_BY_CONTENT}
        self.tracker.status("running")
        self.tracker.parameters({name: value for name, value in settings.items() if name in fixed})
        self._attempt({name: value for name, value in settings.items() if name not in fixed})
        self.tracker.tags({**lineage.tags(self._inputs)})
        self.tracker.text("config.yaml", lineage.config_file(self._request, self._inputs, self._with_text))
        for held_out, context in ((False, "training"), (True, "evaluation")):
            for source in [each for each in self._inputs.sources if each.held_out == held_out][:MOST_DATASETS]:
                self.tracker.dataset(source.name, source.digest, context)

    def training(self, objective: Objective, hardware: Hardware) -> None:
        self.tracker.parameters(_resolved(vars(objective)))
        self._attempt(_resolved(hardware))

    def warnings(self, warnings: dict[str, str]) -> None:
        tags: Settings = {f"health.{name}": text for name, text in warnings.items()}
        self.tracker.tags(tags | {"mlflow.note.content": "\n\n".join(warnings.values())})

    def history(self, rows: list[Metrics]) -> None:
        for row in rows:
            self.tracker.metrics(row, int(row["step"]))

    def step(self, metrics: Metrics) -> None:
        self.history([metrics])
        if time.monotonic() - self._sampled_at > SYSTEM_METRICS_EVERY:
            self._sampled_at = time.monotonic()
            system = {
                "system/cpu_utilization_percentage": psutil.cpu_percent(),
                "system/system_memory_usage_megabytes": psutil.virtual_memory().used / 1e6,
                "system/worker_peak_memory_megabytes": metrics["memory_gb"] * 1e3,
            }
            self.tracker.metrics(system, int(metrics["step"]))

    def outcome(self, result: Result) -> None:
        if result["status"] == "succeeded":
            self._success(result)
        self.tracker.status(result["status"])

    def _success(self, result: Result) -> None:
        # A sweep may yet grow, so its lists stay tags.
        settled = {name: value for name, value in self._settings().items() if not name.startswith("sweep.")}
        self.tracker.parameters(settled | _resolved(result.get("training", {})))
        rows, best = result["rows"], result.get("best", {})
        totals = {f"seconds/{name}": stage["seconds"] for name, stage in result["stages"].items()}
        totals |= {"rows/read": rows["read"], "rows/kept": rows["kept"], "rows/held_out": rows["held_out"]}
        for name in ("auc", "accuracy", "loss"):
            if f"eval/{name}" in best:
                totals[f"best/{name}"] = best[f"eval/{name}"]
        self.tracker.metrics(totals, 0)
        report = self._folder / ("report.html" if self._with_text else "report-without-text.html")
        if report.exists():
            self.tracker.text("report.html", report.read().decode())
        if "best_trial" in result:
            self.tracker.tags({"best_trial": result["best_trial"]})
        elif self._with_text and result["samples"]:
            self.tracker.table("samples.json", result["samples"])
