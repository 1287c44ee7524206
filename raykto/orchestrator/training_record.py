"""Turns the events of training into a run's files, metrics and lines in the terminal."""

import time
from textwrap import shorten
from typing import Any

from raykto.orchestrator import lineage
from raykto.orchestrator.data import Data
from raykto.orchestrator.health import evaluation_warnings, training_warnings
from raykto.orchestrator.logs import Progress, log
from raykto.orchestrator.report import render_report
from raykto.orchestrator.resources import Share
from raykto.orchestrator.run import Run
from raykto.workers.training.batches import Batches
from raykto.workers.training.job import Job


class TrainingRecord:
    def __init__(self, run: Run, job: Job, share: Share, data: Data) -> None:
        self.run, self._job, self._share, self._data = run, job, share, data
        self._steps, self._evaluations = run.output.steps, run.output.evaluations
        self._total, self._started_at = Batches(len(job.train), job.config).steps, time.monotonic()
        self._finished: dict[str, Any] | None = None
        self.is_training = False
        if run.parent:
            run.result["stages"] = run.parent.result["stages"] | {"train": {"seconds": 0.0}}
            run.begin(data, run.parent.result["rows"])
        run.result["training"] = {"workers": share.count, "precision": job.precision, **vars(job.fit)}
        run.publisher.resolved(run.result["training"] | vars(job.objective))

    def add(self, kind: str, content: Any) -> None:
        getattr(self, f"_on_{kind}")(content)

    def _say(self, text: str) -> None:
        log.info("%s%s", self.run.label, text)

    def _on_started(self, event: dict[str, Any]) -> None:
        run, done, fit = self.run, len(event["steps"]), self._job.fit
        self._steps.reset(event["steps"])
        self._evaluations.reset(event["evaluations"])
        run.publisher.history()
        self.is_training, run.result["steps"], run.result["training"]["path"] = True, done, event["path"]
        self._progress = Progress(f"{run.label}train    ", self._total, "steps", done)
        notes = [str(self._share), self._job.precision, f"{event['path']} path"]
        notes += [f"micro-batches of {event['budget']:,} tokens"]
        notes += ["FSDP2"] * fit.sharded + ["activation checkpointing"] * fit.checkpointing
        self._say(f"Training on {', '.join(notes)}.")
        for reason in event["passed_over"][:1]:
            self._say(f"{shorten(reason, 300)}. --verbose shows every path that was tried.")
        if event["path"].startswith("unshared") and not self._job.config.unshared:
            self._say("This model cannot share tokens, so each sequence is computed whole.")
        if done:
            self._say(f"Resumed from step {done} in {event['seconds']:.1f} s.")
        if event["has_new_batches"]:
            self._say(
                "The data is grouped or tokenized differently since that checkpoint. The remaining steps take the new "
                "batches, so this epoch may repeat some examples and leave out others."
            )
        for step in range(1, done + 1):
            run.warn(training_warnings(self._job.objective, self._steps.rows, step))

    def _on_step(self, metrics: dict[str, Any]) -> None:
        run, step = self.run, metrics["step"]
        run.result["steps"] = step
        self._steps.append(metrics)
        run.publisher.step(metrics)
        run.pin_engine()
        shown = {"loss": "loss", "rewards/margin": "margin", "kl": "kl"}
        figures = [f"{short} {metrics[name]:.4f}" for name, short in shown.items() if name in metrics]
        self._progress.show(step, "  ".join([*figures, f"{metrics['tokens_per_second']:,.0f} tokens/s"]))
        run.warn(training_warnings(self._job.objective, self._steps.rows, step))

    def _on_evaluation(self, metrics: dict[str, Any]) -> None:
        self._evaluations.append(metrics)
        self.run.publisher.tracker.metrics(metrics, metrics["step"])
        shown = (name for name in ("eval/loss", "eval/accuracy", "eval/auc") if name in metrics)
        self._say(f"step {metrics['step']}: {'  '.join(f'{name} {metrics[name]:.4f}' for name in shown)}")

    def _on_checkpoint(self, event: dict[str, Any]) -> None:
        self._say(f"Checkpoint at step {event['step']} took {event['seconds']:.1f} s.")

    def _on_restarting(self, reason: str) -> None:
        self.is_training = False
        log.warning("%s%s Restarting from the last checkpoint.", self.run.label, reason)

    def _on_finished(self, event: dict[str, Any]) -> None:
        self._finished = event

    def close(self) -> None:
        """The workers have returned: with a model, or because they were asked to stop."""
        if self._finished is None:
            return
        run, steps, evaluations = self.run, self._steps.rows, self._evaluations.rows
        run.result["stages"]["train"] = {"seconds": round(time.monotonic() - self._started_at, 2)}
        run.result |= {"model": "model", "loss": steps[-1]["loss"], "samples": self._finished["samples"]}
        cards: dict[str, dict[str, Any]] = {"model": evaluations[-1] if evaluations else {"step": len(steps)}}
        if evaluations:
            best_step = self._finished["best_model_step"]
            place = "best_model" if best_step else "model"
            cards[place] = next(each for each in evaluations if each["step"] == (best_step or len(steps)))
            run.result |= {"evaluation": evaluations[-1], "best": cards[place] | {"model": place}}
            run.result["stopped_early"] = len(steps) < self._total
            run.warn(evaluation_warnings(self._job.objective, evaluations[0], cards[place]))
        request = run.request.changed(**vars(self._job.objective))
        for place, figures in cards.items():
            card = lineage.model_card(request, run.inputs, run.result["rows"]["kept"], figures)
            (run.output.folder / place / "README.md").write(card.encode())
        parts = request, run.result, steps, evaluations, self._data, self._finished["rewards"], run.inputs.tokenizer
        (run.output.folder / "report.html").write(render_report(*parts, with_text=True).encode())
        if not request.config.mlflow.log_text:
            (run.output.folder / "report-without-text.html").write(render_report(*parts, with_text=False).encode())
        run.end("succeeded")
