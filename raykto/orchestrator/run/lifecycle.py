"""Opens a job's run, and makes sure that however the job ends, its true status is recorded."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from raykto.orchestrator.logs import log
from raykto.orchestrator.places import create_private, data_home
from raykto.orchestrator.planning.inputs import Inputs
from raykto.orchestrator.reporting.stores import tracking_uri
from raykto.orchestrator.run.lock import locked
from raykto.orchestrator.run.run import Run
from raykto.orchestrator.run.signals import Stop
from raykto.workers.errors import LeaseLost, UsageError


def _mark_stopped(run: Run) -> None:
    for record in run.records:
        if record.has_begun or record is run.top:
            record.mark_stopped()


def _end(run: Run, error: BaseException) -> None:
    is_stop = run.stop.asked or isinstance(error, KeyboardInterrupt)
    for record in reversed(run.records):
        # A refusal before the claim leaves nothing behind.
        if record.has_begun or (record is run.top and not isinstance(error, UsageError)):
            record.end("stopped" if is_stop else "failed", error)


def _deliver(run: Run) -> None:
    for record in run.records:
        record.deliver()


@contextmanager
def opened(inputs: Inputs) -> Iterator[Run]:
    """A run that leaves the block well is delivered to MLflow and published, still under the lock."""
    tracking_uri(inputs.request.config.mlflow)
    if inputs.output.path.startswith(f"{data_home()}/"):
        create_private(data_home())
    stop = Stop()
    with locked(inputs.output, on_loss=stop.abort) as lock:
        run = Run(inputs, lock, stop)
        if run.top.succeeded:
            log.info("%s holds this run, finished. Nothing was trained again.", inputs.output)
        try:
            with stop.handled(lambda: _mark_stopped(run)):
                yield run
        except LeaseLost:  # the output and the MLflow run are now another job's
            raise
        except BaseException as error:
            with suppress(OSError):  # an outage is no loss, and MLflow must still hear of the end
                lock.require()
            _end(run, error)
            _deliver(run)
            if stop.asked:  # whatever broke while stopping, stopping is the cause
                raise KeyboardInterrupt from None
            raise
        _deliver(run)
        run.publish()
