"""Opens a job's run, and makes sure that however the job ends, its true status is recorded."""

from collections.abc import Iterator
from contextlib import contextmanager

from raykto.orchestrator.inputs import Inputs
from raykto.orchestrator.lock import locked
from raykto.orchestrator.run import Run
from raykto.orchestrator.signals import Stop
from raykto.orchestrator.sweep import name_best, trials_of
from raykto.orchestrator.tracking import tracking_uri
from raykto.workers.errors import UsageError


def _open(inputs: Inputs) -> Run:
    tracking_uri(inputs.request.config.mlflow)
    run = Run(inputs, inputs.request, inputs.output)
    run.trials = trials_of(run)
    return run


@contextmanager
def opened(inputs: Inputs, stop: Stop) -> Iterator[Run]:
    if inputs.request.config.dry_run:
        yield _open(inputs)
        return
    with locked(inputs.output):
        run = _open(inputs)
        try:
            with stop.handled(run.mark_stopped):
                yield run
            if run.trials and not run.succeeded:
                name_best(run)
                run.end("succeeded")
        except BaseException as error:
            status = "stopped" if stop.asked or isinstance(error, KeyboardInterrupt) else "failed"
            for each in (*run.trials, run):
                if each.has_begun or (each is run and not isinstance(error, UsageError)):
                    each.end(status, error)
            if stop.asked:  # whatever broke while stopping, stopping is the cause
                raise KeyboardInterrupt from None
            raise
        finally:
            for each in (run, *run.trials):
                each.deliver()
