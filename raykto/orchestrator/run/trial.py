"""Turns the events of one trial's training into its files, metrics and lines in the terminal."""

import time
from textwrap import shorten

from raykto.orchestrator.cluster.placement import Share
from raykto.orchestrator.data.dataset import Data
from raykto.orchestrator.logs import Progress, log
from raykto.orchestrator.reporting import lineage
from raykto.orchestrator.reporting.health import evaluation_warnings, training_warnings
from raykto.orchestrator.reporting.report import Findings, render_report
from raykto.orchestrator.reporting.result import Hardware, Stage, best_model
from raykto.orchestrator.reporting.stores import logs_text
from raykto.orchestrator.run.record import Record
from raykto.workers.objectives.base import Objective
from raykto.workers.training.batches import Batches
from raykto.workers.training.events import Checkpointed, Ended, Evaluated, Event, Finished, Restarting, Started, Stepped
from raykto.workers.training.job import Job
from raykto.workers.training.metrics import Metrics

_IN_PROGRESS_LINE = {"loss": "loss", "rewards/margin": "margin", "kl": "kl"}


def write_model_cards(record: Record, objective: Objective) -> None:
    result, request = record.result, record.request.changed(**vars(objective))
    last: Metrics = {"step": result["steps"]}
    figures_by_model = {"model": result.get("evaluation", last)}
    if "best" in result:
        figures_by_model[best_model(result)] = {
            name: value for name, value in result["best"].items() if name != "model"
        }
    for place, figures in figures_by_model.items():
        if not (record.output.folder / place / "README.md").exists():  # the user may have edited it
            card = lineage.model_card(request, record.inputs, result["rows"]["kept"], figures)
            record.output.write_document(f"{place}/README.md", card)


class TrialRecorder:
    def __init__(self, record: Record, job: Job, share: Share, data: Data) -> None:
        self._record, self._job, self._share, self._data = record, job, share, data
        self._steps, self._evaluations = record.output.steps, record.output.evaluations
        self._total = Batches(len(job.train), job.config).steps
        self._launched_at = time.monotonic()
        self._finished: Finished | None = None

    def add(self, event: Event) -> None:
        match event:
            case Started():
                self._started(event)
            case Stepped(metrics):
                self._stepped(metrics)
            case Evaluated(metrics):
                self._evaluated(metrics)
            case Checkpointed(step, seconds):
                self._say(f"Checkpoint at step {step} took {seconds:.1f} s.")
            case Restarting(reason):
                log.warning("%s%s Restarting from the last checkpoint.", self._record.label, reason)
            case Finished():
                self._finished = event
            case Ended(error):
                self._record.result["stages"]["train"] = Stage(seconds=round(time.monotonic() - self._launched_at, 2))
                if error:
                    self._record.end("failed", error)
                elif self._finished:  # or else the workers were asked to stop
                    self._succeeded(self._finished)

    def _say(self, text: str) -> None:
        log.info("%s%s", self._record.label, text)

    def _started(self, event: Started) -> None:
        record, job, fit = self._record, self._job, event.fit
        done = record.result["steps"] = len(event.steps)
        self._steps.reset(event.steps)
        if job.held_out:  # otherwise a file of that name is the user's
            self._evaluations.reset(event.evaluations)
        record.result["training"] = Hardware(
            workers=self._share.count,
            precision=job.precision,
            budget=fit.budget,
            checkpointing=fit.checkpointing,
            sharded=fit.sharded,
            path=event.path,
        )
        record.publisher.training(job.objective, record.result["training"])
        record.publisher.history(event.steps + event.evaluations)
        self._progress = Progress(f"{record.label}train    ", self._total, "steps", done)
        self._say(f"Training on {self._share}, {job.precision}, {event.path} path, {fit}.")
        for reason in event.passed_over[:1]:
            self._say(f"{shorten(reason, 300)}. --verbose shows every path that was tried.")
        if event.path.startswith("unshared") and not job.config.unshared:
            self._say("This model cannot share tokens, so each sequence is computed whole.")
        if done:
            self._say(f"Resumed from step {done} in {event.seconds:.1f} s.")
        if event.has_new_batches:
            self._say(
                "The data is grouped or tokenized differently since that checkpoint. The remaining steps take the new "
                "batches, so this epoch may repeat some examples and leave out others."
            )
        for step in range(1, done + 1):
            record.warn(training_warnings(job.objective, self._steps.rows, step))

    def _stepped(self, metrics: Metrics) -> None:
        record = self._record
        step = record.result["steps"] = int(metrics["step"])
        self._steps.append(metrics)
        record.publisher.step(metrics)
        if engine := record.result["stages"]["reference"].get("engine"):
            record.pin_engine(engine)
        figures = [f"{short} {metrics[name]:.4f}" for name, short in _IN_PROGRESS_LINE.items() if name in metrics]
        self._progress.show(step, "  ".join([*figures, f"{metrics['tokens_per_second']:,.0f} tokens/s"]))
        record.warn(training_warnings(self._job.objective, self._steps.rows, step))

    def _evaluated(self, metrics: Metrics) -> None:
        self._evaluations.append(metrics)
        self._record.publisher.history([metrics])
        shown = (name for name in ("eval/loss", "eval/accuracy", "eval/auc") if name in metrics)
        self._say(f"step {metrics['step']}: {'  '.join(f'{name} {metrics[name]:.4f}' for name in shown)}")

    def _succeeded(self, finished: Finished) -> None:
        record, result = self._record, self._record.result
        steps, evaluations = self._steps.rows, self._evaluations.rows
        result["model"] = "model"
        result["loss"] = steps[-1]["loss"]
        result["samples"] = finished.samples
        if evaluations:
            place = "best_model" if finished.best_model_step else "model"
            best = next(each for each in evaluations if each["step"] == (finished.best_model_step or len(steps)))
            result["evaluation"] = evaluations[-1]
            result["best"] = {**best, "model": place}
            result["stopped_early"] = len(steps) < self._total
            record.warn(evaluation_warnings(self._job.objective, evaluations[0], best))
        write_model_cards(record, self._job.objective)
        request = record.request
        findings = Findings(request, result, steps, evaluations, self._data, finished.rewards, record.inputs.tokenizer)
        record.output.write_document("report.html", render_report(findings, with_text=True))
        if not logs_text(request.config.mlflow):
            record.output.write_document("report-without-text.html", render_report(findings, with_text=False))
        record.end("succeeded")
