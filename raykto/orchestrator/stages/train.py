"""Trains a job's trials, as many at a time as the cluster holds, and hands their events to their records."""

import time

from raykto.orchestrator.data import Data
from raykto.orchestrator.logs import log
from raykto.orchestrator.resources import Share
from raykto.orchestrator.run import Run
from raykto.orchestrator.signals import Stop
from raykto.orchestrator.training_record import TrainingRecord
from raykto.workers.errors import NonFinite, ReferenceMismatch, RunError, UsageError
from raykto.workers.training.job import Job

STOP_GRACE = 120  # seconds to finish the step and write a checkpoint


def _explained(error: BaseException, data: Data, run: Run) -> BaseException:
    trial = f"Trial {run.output.folder.name}: " if run.parent else ""
    if isinstance(error, NonFinite):
        places = "; ".join(data.place(row) for row in error.rows[:16])
        return RunError(
            f"{trial}The loss or gradient of step {error.step} is not finite, so the update was not made. Lower "
            f"--learning_rate, or look at its rows: {places}{'; and more' if len(error.rows) > 16 else ''}."
        )
    if isinstance(error, UsageError | RunError):
        return (UsageError if isinstance(error, UsageError) else RunError)(f"{trial}{error}")
    return RunError(f"{trial}Training failed more often than --max_failures allows, or lost its resources.\n{error}")


def train(trials: list[tuple[Run, Job]], data: Data, share: Share, side_by_side: int, stop: Stop) -> None:
    """A failed trial does not end the others; its error is raised once they are done. One that diverges would do so
    again, so that is a finding of its sweep and no error."""
    from raykto.orchestrator.stages.ray_train import Training

    waiting, running = trials[::-1], dict[TrainingRecord, Training]()
    errors, divergences = list[BaseException](), list[BaseException]()
    with stop.deferred():
        while running or (waiting and not stop.asked):
            while waiting and len(running) < side_by_side and not stop.asked:
                run, job = waiting.pop()
                record = TrainingRecord(run, job, share, data)
                running[record] = Training(job, share)
            for record, training in list(running.items()):
                for kind, content in training.poll(stop.asked):
                    if kind not in ("fatal", "ended"):
                        record.add(kind, content)
                        continue
                    running.pop(record).wait(20)
                    if content is None:
                        record.close()
                    elif isinstance(content, ReferenceMismatch):
                        waiting.clear()
                        errors.insert(0, content)
                    elif not stop.asked:
                        error = _explained(content, data, record.run)
                        (divergences if isinstance(content, NonFinite) else errors).append(error)
                        record.run.end("failed", error)
                    break
            if stop.asked and (stop.since > STOP_GRACE or not any(record.is_training for record in running)):
                break
            time.sleep(0.5)  # on CPU, every look takes time from the workers
    if stop.asked and not all(run.succeeded for run, _ in trials):
        raise KeyboardInterrupt
    has_a_model = any(other.succeeded for run, _ in trials[:1] if run.parent for other in run.parent.trials)
    fatal = errors[:1] or ([] if has_a_model else divergences[:1])
    for error in (*errors, *divergences)[len(fatal) :]:
        log.warning("%s", error)
    if fatal:
        raise fatal[0]
