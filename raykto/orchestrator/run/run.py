"""All that is recorded of a job. The pipeline hands it each stage's value."""

import time
from collections.abc import Iterable

from raykto.orchestrator.logs import log
from raykto.orchestrator.planning.inputs import Inputs
from raykto.orchestrator.planning.job_plan import JobPlan
from raykto.orchestrator.planning.sweeps import TrialSpec
from raykto.orchestrator.reporting.publishing import push_to_hub, register_model
from raykto.orchestrator.reporting.result import Stage, best_model
from raykto.orchestrator.reporting.stores import dashboard
from raykto.orchestrator.run.lock import Lock
from raykto.orchestrator.run.output import Output
from raykto.orchestrator.run.ranking import name_best
from raykto.orchestrator.run.record import Record
from raykto.orchestrator.run.signals import Stop
from raykto.orchestrator.run.trial import TrialRecorder, write_model_cards
from raykto.orchestrator.stages.prepare import Prepared
from raykto.orchestrator.stages.score import Scores
from raykto.workers.errors import Diverged, LeaseLost, RunError, UsageError
from raykto.workers.reference.scorer import Engine
from raykto.workers.storage import Location
from raykto.workers.training.events import Ended, Event, Finished, Launched
from raykto.workers.training.job import Job
from raykto.workers.training.saved import has_checkpoint, is_saved


class Run:
    """Every job has trials. `top` is the record in the output folder itself: a sweep's overview, or the only trial."""

    def __init__(self, inputs: Inputs, lock: Lock, stop: Stop) -> None:
        self._inputs, self.lock, self.stop = inputs, lock, stop
        self.top = Record(inputs, inputs.request, Output(inputs.output, lock.require))
        self._trials = {spec.folder: self._record_of(spec) for spec in inputs.trials}
        self.records = list(dict.fromkeys([self.top, *self._trials.values()]))

    def _record_of(self, spec: TrialSpec) -> Record:
        if spec.folder == self.top.output.folder:
            return self.top
        return Record(self._inputs, spec.request, Output(spec.folder, self.lock.require), sweep=self.top)

    def _best_trial(self) -> Record:
        name = self.top.result.get("best_trial")
        return self._trials[self.top.output.folder / "trials" / name] if name else self.top

    def _lost_models(self) -> list[Location]:
        places = dict.fromkeys([self.top.result["model"], best_model(self.top.result)])
        return [self.top.output.folder / place for place in places if not is_saved(self.top.output.folder / place)]

    def to_save_again(self) -> tuple[TrialSpec, int] | None:
        """If a model that the result names is gone: its trial, and that trial's last step."""
        lost = self._lost_models()
        if not lost:
            return None
        trial = self._best_trial()
        last = trial.result["steps"]
        steps = last, int(trial.result.get("best", {}).get("step", last))
        if not all(has_checkpoint(trial.output.folder, step) for step in steps):
            raise UsageError(
                f"This run finished, but {lost[0]} is gone, and no checkpoint is left to make it from. "
                "Give another --output to train again."
            )
        log.info("%s is gone, and will be made again from its checkpoint.", lost[0])
        return TrialSpec(trial.request, trial.output.folder), last

    def saved_again(self, events: Iterable[tuple[Job, Event]]) -> None:
        """The result and the MLflow run stay as training left them."""
        for job, event in events:
            if isinstance(event, Ended) and event.error:
                raise event.error
            if isinstance(event, Finished):
                write_model_cards(self._best_trial(), job.objective)
        for model in self._lost_models():
            raise RunError(f"{model} could not be made again, as its checkpoint is damaged.")

    @property
    def engine(self) -> Engine | None:
        """Whose scores some trial has already trained on."""
        return next((record.engine for record in self.records if record.engine), None)

    def unfinished(self) -> list[TrialSpec]:
        return [spec for spec in self._inputs.trials if not self._trials[spec.folder].succeeded]

    def begin(self, prepared: Prepared) -> None:
        self.top.result["stages"]["prepare"] = Stage(
            seconds=round(prepared.seconds, 2),
            cached=prepared.cached,
            shards=prepared.shards,
            tokenized_shards=prepared.tokenized_shards,
        )
        self.top.begin(prepared.rows)
        file = self.top.output.folder / "rejects.jsonl"
        if rejects := prepared.data.rejects():
            if not file.exists():  # an earlier attempt's has the same rows, or the user's repairs
                self.top.output.write_lines(file.name, rejects)
            log.info("Broken rows are in %s.", file)
        log.info("Output: %s\nDashboard: %s", self.top.output.folder, dashboard(self._inputs.request.config.mlflow))

    def scored(self, scores: Scores) -> None:
        stages = self.top.result["stages"]
        stages["reference"] = Stage(
            seconds=round(stages["reference"]["seconds"] + scores.seconds, 2),
            cached=not scores.new_sequences,
            engine=scores.engine,
            scored=scores.new_sequences,
            busy_seconds=round(scores.busy_seconds, 2),
        )

    def trained(self, events: Iterable[tuple[Job, Event]], plan: JobPlan) -> None:
        """A failed trial's error is raised once the others are done."""
        started, recorders, errors = time.monotonic(), {}, []
        with self.stop.deferred():
            for job, event in events:
                record = self._trials[job.output]
                if isinstance(event, Launched):
                    recorders[job.output] = TrialRecorder(record, job, plan.placement.share, plan.data)
                    if record.sweep:
                        record.result["stages"] = self.top.result["stages"] | {"train": Stage(seconds=0.0)}
                        record.begin(self.top.result["rows"])
                if isinstance(event, Ended) and isinstance(event.error, LeaseLost):
                    raise event.error
                recorders[job.output].add(event)
                if isinstance(event, Ended) and event.error:
                    errors.append(_of_trial(event.error, record))
        if self.stop.asked and self.unfinished():
            raise KeyboardInterrupt
        self._raise_the_first(errors)
        if not self.top.succeeded:  # a sweep
            self.top.result["stages"]["train"] = Stage(seconds=round(time.monotonic() - started, 2))
            name_best(self.top, list(self._trials.values()))
            self.top.end("succeeded")

    def _raise_the_first(self, errors: list[BaseException]) -> None:
        """A trial that diverged would do so again, so beside one that succeeded it is a finding and no error."""
        has_a_model = any(trial.succeeded for trial in self._trials.values())
        fatal = [error for error in errors if not isinstance(error, Diverged)] or ([] if has_a_model else errors)
        for error in errors:
            if error not in fatal[:1]:
                log.warning("%s", error)
        if fatal:
            raise fatal[0]

    def publish(self) -> None:
        """The uploads that were asked for."""
        config, result = self._inputs.request.config, self.top.result
        model = self.top.output.folder / best_model(result)
        if config.mlflow.register_model:
            tracker = self._best_trial().publisher.tracker
            result["registered_as"] = register_model(model, config.mlflow.register_model, tracker)
            self.top.save()
        if config.push_to_hub and result.get("pushed_to") != config.push_to_hub:
            push_to_hub(model, config.push_to_hub)
            result["pushed_to"] = config.push_to_hub
            self.top.save()


def _of_trial(error: BaseException, record: Record) -> BaseException:
    if not record.sweep:
        return error
    kind = type(error) if isinstance(error, Diverged | UsageError) else RunError
    return kind(f"Trial {record.output.folder.name}: {error}")
