"""The record of one run, across its restarts: its output folder, its MLflow run and its lines in the terminal."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from raykto.orchestrator import lineage
from raykto.orchestrator.data import Data
from raykto.orchestrator.health import data_warnings, training_warnings
from raykto.orchestrator.inputs import Inputs
from raykto.orchestrator.job_config import Request
from raykto.orchestrator.logs import Progress, log, redact
from raykto.orchestrator.output import Output, as_lines
from raykto.orchestrator.report import render_report
from raykto.orchestrator.resources import Share
from raykto.orchestrator.tracking import Tracker
from raykto.workers.storage import Location
from raykto.workers.training.batches import Batches
from raykto.workers.training.job import Job
from raykto.workers.training.merit import best_evaluation

SYSTEM_METRICS_EVERY = 10  # seconds


class Run:
    def __init__(self, inputs: Inputs, request: Request, folder: Location, parent: "Run | None" = None) -> None:
        self.inputs, self.request, self.output, self.parent = inputs, request, Output(folder), parent
        self._label = f"{folder.name} " if parent else ""
        self._state = self.output.earlier_run(request.settings(), inputs.contents)
        earlier = self.output.read("result.json") or {}
        self.succeeded = earlier.get("status") == "succeeded"
        self.result: dict[str, Any] = (
            earlier
            if self.succeeded
            else {
                "status": "failed",
                "steps": earlier.get("steps", 0),
                "mlflow_run_id": earlier.get("mlflow_run_id"),
                "output": str(folder),
                "rows": {"read": 0, "kept": 0},
                "warnings": {},
                "stages": {name: {"seconds": 0.0, "cached": False} for name in ("prepare", "reference")}
                | {"train": {"seconds": 0.0}},
            }
        )
        self.trials: list[Run] = []
        self.is_training = self._ended = False
        self._tracker: Tracker | None = None
        self._finished: dict[str, Any] | None = None
        self._started_at = self._sampled_at = time.monotonic()

    @property
    def engine(self) -> Any:
        """The engine whose scores this run, or one of its trials, has already trained on."""
        return next(
            (run._state["engine"] for run in (self, *self.trials) if run._state and "engine" in run._state), None
        )

    @property
    def has_begun(self) -> bool:
        return self._tracker is not None

    @property
    def tracker(self) -> Tracker:
        if self._tracker is None:
            assert self._state
            config, folder = self.request.config.mlflow, self.output.folder
            name = folder.name if self.parent else config.run_name or folder.name
            self._tracker = Tracker(config, self._state["uid"], name, self.parent.tracker if self.parent else None)
        return self._tracker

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
        if self._state is None:
            self._state = {
                "uid": uuid.uuid4().hex,
                "settings": self.request.settings(),
                "contents": self.inputs.contents,
            }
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
        self.tracker.status("running")
        self._track_lineage()
        self._warn(data_warnings(rows), quietly=bool(self.parent))

    def _track_lineage(self) -> None:
        with_text, settings = self.request.config.mlflow.log_text, self.request.settings(free_too=True)
        self.tracker.parameters(settings if with_text else lineage.without_text(settings))
        self.tracker.tags(lineage.tags(self.inputs))
        self.tracker.text("config.yaml", lineage.config_file(self.request, self.inputs, with_text))
        for source in self.inputs.sources[:50]:
            self.tracker.dataset(source.name, source.digest, "evaluation" if source.held_out else "training")

    def _warn(self, warnings: dict[str, str], quietly: bool = False) -> None:
        for name in warnings.keys() - self.result["warnings"].keys():
            self.result["warnings"][name] = warnings[name]
            self.tracker.tags(
                {f"health.{name}": warnings[name], "mlflow.note.content": "\n\n".join(self.result["warnings"].values())}
            )
            if not quietly:
                log.warning("%s%s", self._label, warnings[name])

    def start_training(self, job: Job, share: Share, data: Data) -> None:
        if self.parent:
            self.result["stages"] = self.parent.result["stages"] | {"train": {"seconds": 0.0}}
            self.begin(data, self.parent.result["rows"])
        self._job, self._started_at = job, time.monotonic()
        self._total = Batches(len(job.train), job.config).steps
        self.result["training"] = {"workers": share.count, "precision": job.precision, **vars(job.fit)}
        self.tracker.parameters(
            {f"resolved.{name}": value for name, value in (self.result["training"] | vars(job.objective)).items()}
        )
        self._share = share

    def record(self, kind: str, content: Any) -> None:
        getattr(self, f"_on_{kind}")(content)

    def _on_started(self, event: dict[str, Any]) -> None:
        done, fit = len(event["steps"]), self._job.fit
        self.output.steps.reset(event["steps"])
        self.output.evaluations.reset(event["evaluations"])
        self._track_history()
        self.is_training, self.result["steps"], self.result["training"]["path"] = True, done, event["path"]
        self._progress = Progress(f"{self._label}train    ", self._total, "steps", done)
        notes = [
            f"{self._share}",
            self._job.precision,
            f"{event['path']} path",
            f"micro-batches of {event['budget']:,} tokens",
        ]
        notes += ["FSDP2"] * fit.sharded + ["activation checkpointing"] * fit.checkpointing
        log.info("%sTraining on %s.", self._label, ", ".join(notes))
        if done:
            log.info("%sResumed from step %d in %.1f s.", self._label, done, event["seconds"])

    def _track_history(self) -> None:
        for row in (*self.output.steps.rows, *self.output.evaluations.rows):
            self.tracker.metrics(row, row["step"])

    def _on_step(self, metrics: dict[str, Any]) -> None:
        step = self.result["steps"] = metrics["step"]
        self.output.steps.append(metrics)
        self.tracker.metrics(metrics, step)
        assert self._state
        if "engine" not in self._state and (engine := self.result["stages"]["reference"].get("engine")):
            self._state["engine"] = engine
            self.output.write("run.json", self._state)
        shown = {"loss": "loss", "rewards/margin": "margin", "kl": "kl"}
        figures = [f"{short} {metrics[name]:.4f}" for name, short in shown.items() if name in metrics]
        self._progress.show(step, "  ".join([*figures, f"{metrics['tokens_per_second']:,.0f} tokens/s"]))
        self._warn(training_warnings(self.request.objective, self.output.steps.rows))
        if step == 1 or time.monotonic() - self._sampled_at > SYSTEM_METRICS_EVERY:
            self._sampled_at, memory = time.monotonic(), psutil.virtual_memory()
            system = {
                "cpu_utilization_percentage": psutil.cpu_percent(),
                "system_memory_usage_megabytes": memory.used / 1e6,
            }
            system["worker_peak_memory_megabytes"] = metrics["memory_gb"] * 1e3
            self.tracker.metrics({f"system/{name}": value for name, value in system.items()}, step)

    def _on_evaluation(self, metrics: dict[str, Any]) -> None:
        self.output.evaluations.append(metrics)
        self.tracker.metrics(metrics, metrics["step"])
        figures = [
            f"{name} {metrics[name]:.4f}" for name in ("eval/loss", "eval/accuracy", "eval/auc") if name in metrics
        ]
        log.info("%sstep %d: %s", self._label, metrics["step"], "  ".join(figures))

    def _on_checkpoint(self, event: dict[str, Any]) -> None:
        log.info("%sCheckpoint at step %d took %.1f s.", self._label, event["step"], event["seconds"])

    def _on_restarting(self, reason: str) -> None:
        self.is_training = False
        log.warning("%s%s Restarting from the last checkpoint.", self._label, reason)

    def _on_finished(self, event: dict[str, Any]) -> None:
        self._finished = event

    def end_training(self, data: Data) -> None:
        """The workers have returned: with a model, or because they were asked to stop."""
        self.is_training = False
        if self._finished is None:
            return
        folder, evaluations = self.output.folder, self.output.evaluations.rows
        steps = self.output.steps.rows
        self.result["stages"]["train"] = {"seconds": round(time.monotonic() - self._started_at, 2)}
        self.result |= {"model": "model", "loss": steps[-1]["loss"], "samples": self._finished["samples"]}
        if best := best_evaluation(self.request.objective, evaluations):
            place = "best_model" if best["step"] != len(steps) and (folder / "best_model").exists() else "model"
            self.result |= {"evaluation": evaluations[-1], "best": best | {"model": place}}
            self.result["stopped_early"] = len(steps) < self._total
        card = lineage.model_card(self.request.changed(**vars(self._job.objective)), self.inputs, self.result)
        for name in {"model", self.result.get("best", {}).get("model", "model")}:
            (folder / name / "README.md").write(card.encode())
        parts = self.request, self.result, steps, evaluations, data, self._finished["rewards"], self.inputs.tokenizer
        (folder / "report.html").write(render_report(*parts, with_text=True).encode())
        if not self.request.config.mlflow.log_text:
            (folder / "report-without-text.html").write(render_report(*parts, with_text=False).encode())
        self.end("succeeded")

    def mark_stopped(self) -> None:
        """Quick, for a signal handler; `end` completes it."""
        for run in (self, *self.trials):
            if not (run.succeeded or run._ended) and (run is self or run._tracker):
                run._save("stopped")

    def _save(self, status: str) -> None:
        self.result["status"], self.succeeded = status, status == "succeeded"
        if self._tracker:
            self.result["mlflow_run_id"] = self._tracker.run_id or self.result["mlflow_run_id"]
        self.output.write("result.json", self.result)
        if self._tracker and not self.succeeded:
            self._tracker.status(status)

    def end(self, status: str, error: BaseException | None = None) -> None:
        """Record the outcome on disk; `deliver` then waits for MLflow."""
        if self._ended or self.succeeded:
            return
        self._ended = True
        self.result |= {"error": str(error) or type(error).__name__} if error and status == "failed" else {}
        with suppress(*([OSError] if error else [])):  # a full disk must not hide the first error
            self.output.steps.flush()
            self.output.evaluations.flush()
            self._save(status)
        if self._tracker and not self.succeeded:
            self._tracker.status(status)

    def deliver(self) -> None:
        """Hand MLflow the rest. What it cannot take now is sent when the same command runs again."""
        if self.result.get("mlflow_delivered") or not (self._tracker or self.succeeded):
            return
        if self.succeeded:
            if self._tracker is None:
                self._track_lineage()
                self.output.steps.load()
                self.output.evaluations.load()
                self._track_history()
            self._track_outcome()
        self.result["mlflow_delivered"] = self.tracker.flush()
        self.result["mlflow_run_id"] = self.tracker.run_id or self.result["mlflow_run_id"]
        if not self.result["mlflow_delivered"]:
            log.warning("MLflow does not have all records yet. Run the same command again to send them.")
        with suppress(OSError):
            self.output.write("result.json", self.result)

    def _track_outcome(self) -> None:
        config, folder, result = self.request.config.mlflow, self.output.folder, self.result
        self.tracker.metrics({f"seconds/{name}": stage["seconds"] for name, stage in result["stages"].items()}, 0)
        self.tracker.metrics({f"rows/{name}": result["rows"][name] for name in ("read", "kept", "held_out")}, 0)
        if (report := folder / ("report.html" if config.log_text else "report-without-text.html")).exists():
            self.tracker.text("report.html", report.read().decode())
        if config.log_text and result.get("samples"):
            self.tracker.table("samples.json", result["samples"])
        if "best_trial" in result:
            self.tracker.tags({"best_trial": result["best_trial"]})
            self.tracker.metrics({name: value for name, value in result["best"].items() if name.startswith("eval/")}, 0)
        if config.register_model and not self.parent:
            pins = [
                f"{name}=={each.partition('+')[0]}"
                for name, each in lineage.versions().items()
                if name in ("torch", "transformers")
            ]
            self.tracker.register(folder / result["model"], config.register_model, pins)
        self.tracker.status("succeeded")
