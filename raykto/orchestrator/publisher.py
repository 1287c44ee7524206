"""What a run shows in MLflow. Users' text goes there from this file alone."""

import time
from typing import Any

import psutil

from raykto.orchestrator import lineage
from raykto.orchestrator.inputs import Inputs
from raykto.orchestrator.job_config import Request
from raykto.orchestrator.output import Output
from raykto.orchestrator.tracking import Tracker

SYSTEM_METRICS_EVERY = 10  # seconds
MOST_DATASETS = 50  # for training, and as many for evaluation


class Publisher:
    def __init__(self, inputs: Inputs, request: Request, output: Output, uid: str, parent: "Publisher | None") -> None:
        self._inputs, self._request, self._output = inputs, request, output
        config, name = request.config.mlflow, output.folder.name
        self._with_text, self._sampled_at = config.log_text, float("-inf")
        self.tracker: Tracker = Tracker(
            config, uid, name if parent else config.run_name or name, parent.tracker if parent else None
        )

    def opening(self) -> None:
        settings = self._request.settings(free_too=True)
        self.tracker.status("running")
        self.tracker.parameters(settings if self._with_text else lineage.without_text(settings))
        self.tracker.tags(lineage.tags(self._inputs))
        self.tracker.text("config.yaml", lineage.config_file(self._request, self._inputs, self._with_text))
        for held_out, context in ((False, "training"), (True, "evaluation")):
            for source in [each for each in self._inputs.sources if each.held_out == held_out][:MOST_DATASETS]:
                self.tracker.dataset(source.name, source.digest, context)

    def resolved(self, settings: dict[str, Any]) -> None:
        self.tracker.parameters({f"resolved.{name}": value for name, value in settings.items()})

    def warnings(self, warnings: dict[str, str]) -> None:
        tags = {f"health.{name}": text for name, text in warnings.items()}
        self.tracker.tags(tags | {"mlflow.note.content": "\n\n".join(warnings.values())})

    def history(self) -> None:
        for row in (*self._output.steps.rows, *self._output.evaluations.rows):
            self.tracker.metrics(row, row["step"])

    def step(self, metrics: dict[str, Any]) -> None:
        self.tracker.metrics(metrics, metrics["step"])
        if time.monotonic() - self._sampled_at > SYSTEM_METRICS_EVERY:
            self._sampled_at = time.monotonic()
            system = {
                "system/cpu_utilization_percentage": psutil.cpu_percent(),
                "system/system_memory_usage_megabytes": psutil.virtual_memory().used / 1e6,
                "system/worker_peak_memory_megabytes": metrics["memory_gb"] * 1e3,
            }
            self.tracker.metrics(system, metrics["step"])

    def outcome(self, result: dict[str, Any]) -> None:
        if result["status"] == "succeeded":
            self._success(result)
        self.tracker.status(result["status"])

    def _success(self, result: dict[str, Any]) -> None:
        totals = {f"seconds/{name}": stage["seconds"] for name, stage in result["stages"].items()}
        totals |= {f"rows/{name}": result["rows"][name] for name in ("read", "kept", "held_out")}
        best = result.get("best", {})
        totals |= {
            f"best/{name}": best[f"eval/{name}"] for name in ("auc", "accuracy", "loss") if f"eval/{name}" in best
        }
        self.tracker.metrics(totals, 0)
        report = self._output.folder / ("report.html" if self._with_text else "report-without-text.html")
        if report.exists():
            self.tracker.text("report.html", report.read().decode())
        if "best_trial" in result:
            self.tracker.tags({"best_trial": result["best_trial"]})
        elif self._with_text and result["samples"]:
            self.tracker.table("samples.json", result["samples"])

    def all_again(self, result: dict[str, Any]) -> None:
        """For a finished run that this store has not had whole."""
        self.opening()
        self._output.steps.load()
        self._output.evaluations.load()
        self.history()
        self.warnings(result["warnings"])
        self.outcome(result)
