"""Trains a job's trials, as many at a time as the cluster holds, and hands their events to their runs."""

import time

from raykto.orchestrator.data import Data
from raykto.orchestrator.logs import log
from raykto.orchestrator.resources import Share
from raykto.orchestrator.run import Run
from raykto.orchestrator.signals import Stop
from raykto.workers.errors import NonFinite, ReferenceMismatch, RunError, UsageError
from raykto.workers.training.job import Job

STOP_GRACE = 120  # seconds to finish the step and write a checkpoint


def _explained(error: BaseException, data: Data) -> BaseException:
    if isinstance(error, NonFinite):
        places = "; ".join(data.place(row) for row in error.rows[:16])
        return RunError(
            f"The loss or gradient of step {error.step} is not finite, so the update was not made. Lower "
            f"--learning_rate, or look at its rows: {places}{'; and more' if len(error.rows) > 16 else ''}."
        )
    if isinstance(error, UsageError | RunError):
        return error
    return RunError(f"Training failed more often than --max_failures allows, or lost its resources.\n{error}")


def train(trials: list[tuple[Run, Job]], data: Data, share: Share, side_by_side: int, stop: Stop) -> None:
    """A failed trial does not end the others; its error is raised once they are done."""
    from raykto.orchestrator.stages.ray_train import Training

    waiting, running, errors = trials[::-1], dict[Run, Training](), list[BaseException]()
    with stop.deferred():
        while running or (waiting and not stop.asked):
            while waiting and len(running) < side_by_side and not stop.asked:
                run, job = waiting.pop()
                run.start_training(job, share, data)
                running[run] = Training(job, share)
            for run, training in list(running.items()):
                for kind, content in training.poll(stop.asked):
                    if kind not in ("fatal", "ended"):
                        run.record(kind, content)
                        continue
                    running.pop(run).wait(20)
                    if content is None:
                        run.end_training(data)
                    elif isinstance(content, ReferenceMismatch):
                        waiting.clear()
                        errors.insert(0, content)
                    elif not stop.asked:
                        errors.append(_explained(content, data))
                        run.end("failed", errors[-1])
                    break
            if stop.asked and (stop.since > STOP_GRACE or not any(run.is_training for run in running)):
                break
            time.sleep(0.25)
    if stop.asked and not all(run.succeeded for run, _ in trials):
        raise KeyboardInterrupt
    for error in errors[1:]:
        log.warning("%s", error)
    if errors:
        raise errors[0]
