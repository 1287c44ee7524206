"""Trains jobs, as many at a time as their placement says, and yields what happens in each."""

import time
from collections.abc import Iterator
from typing import Protocol

from raykto.orchestrator.data.dataset import Data
from raykto.orchestrator.planning.job_plan import Placement
from raykto.workers.errors import Diverged, NonFinite, ReferenceMismatch, RunError, UsageError
from raykto.workers.training.events import Ended, Event, Launched, Restarting, Started
from raykto.workers.training.job import Job

STOP_GRACE = 120  # seconds to finish the step and write a checkpoint
ROWS_NAMED = 16


class Stopping(Protocol):
    @property
    def asked(self) -> bool: ...

    @property
    def since(self) -> float: ...


def _explained(error: BaseException, data: Data) -> BaseException:
    if isinstance(error, NonFinite):
        places = "; ".join(data.place(row) for row in error.rows[:ROWS_NAMED])
        return Diverged(
            f"The loss or gradient of step {error.step} is not finite, so the update was not made. Lower "
            f"--learning_rate, or look at its rows: {places}{'; and more' if len(error.rows) > ROWS_NAMED else ''}."
        )
    if isinstance(error, UsageError | RunError):
        return error
    return RunError(f"Training failed more often than --max_failures allows, or lost its resources.\n{error}")


def train(jobs: list[Job], data: Data, placement: Placement, stop: Stopping) -> Iterator[tuple[Job, Event]]:
    """A job that fails ends with its error, and the others go on. Wrong reference scores concern all, and raise."""
    from raykto.orchestrator.cluster.trainer import Training

    waiting = jobs[::-1]
    running: list[Training] = []
    stepping: set[Training] = set()
    mismatch = None
    while running or (waiting and not stop.asked):
        while waiting and len(running) < placement.side_by_side and not stop.asked:
            yield waiting[-1], Launched()
            running.append(Training(waiting.pop(), placement.share))
        for training in list(running):
            for event in training.poll(stop.asked):
                if isinstance(event, Started):
                    stepping.add(training)
                elif isinstance(event, Restarting | Ended):
                    stepping.discard(training)
                if not isinstance(event, Ended):
                    yield training.job, event
                    continue
                running.remove(training)
                training.wait()
                if isinstance(event.error, ReferenceMismatch):
                    mismatch = event.error
                    waiting.clear()
                elif event.error is None or not stop.asked:
                    yield training.job, Ended(event.error and _explained(event.error, data))
                break
        if stop.asked and (stop.since > STOP_GRACE or not stepping):
            return
        time.sleep(0.5 if running else 0)  # on CPU, every look takes time from the workers
    if mismatch:
        raise mismatch
