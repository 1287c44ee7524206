"""MLflow, from a thread that retries, so that training never waits for it. The only module that imports mlflow."""

import json
import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from raykto.orchestrator.logs import log
from raykto.orchestrator.masking import masked
from raykto.orchestrator.places import ARTIFACTS, create_private, data_home
from raykto.orchestrator.reporting.stores import default_database, is_server, local_database, tracking_uri
from raykto.orchestrator.request import Settings
from raykto.workers.config import Mlflow
from raykto.workers.errors import excerpt

STATUSES = {"succeeded": "FINISHED", "failed": "FAILED", "stopped": "KILLED", "running": "RUNNING"}
PATIENCE = 20.0  # seconds without progress before a finished job gives up on the server
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
_TOTALS = ("system/", "seconds/", "best/")  # a later attempt's value replaces these
_first_contact = threading.Lock()


class ExperimentDeleted(Exception):
    """Restoring it would bring back all its runs, which someone meant to remove."""


def _create_store(database: Path) -> None:
    """Aside and then linked into place: a kill, or a second job, would leave a store half migrated."""
    from mlflow import MlflowClient

    is_default = database == default_database()
    if is_default:
        create_private(database.parent)
        create_private(database.with_name(ARTIFACTS))
    database.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=database.parent, prefix=".mlflow-") as scratch:
        MlflowClient(f"sqlite:///{scratch}/new.db").search_experiments(max_results=1)
        if is_default:
            os.chmod(f"{scratch}/new.db", 0o600)
        with suppress(FileExistsError):
            os.link(f"{scratch}/new.db", database)


def _is_permanent(error: Exception) -> bool:
    refusals = ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST", "INVALID_STATE")
    return getattr(error, "error_code", None) in refusals or isinstance(error, TypeError | ImportError)


class Tracker:
    """One MLflow run, found again by `uid` after a restart. Calls return at once and are delivered in order.

    Files have a queue of their own, since they go to another store, which may fail alone.
    """

    def __init__(self, config: Mlflow, uid: str, name: str, parent: "Tracker | None" = None) -> None:
        os.environ.update(_SETTINGS | os.environ)
        self._config, self._uri = config, tracking_uri(config)
        self._mlflow: Any = None
        self._uid, self._name, self._parent = uid, name, parent
        self._client: Any = None
        self.run_id: str | None = None
        self._delivered: dict[str, set[int]] = {}
        self._metrics: deque[tuple[str, float, int, int]] = deque()
        self._calls: deque[Callable[[], None]] = deque([self._attach])
        self._files: deque[Callable[[], None]] = deque()
        self._failing = self._refused = False
        self._wake = threading.Event()
        threading.Thread(target=self._deliver, daemon=True).start()

    def _experiment(self) -> str:
        database = local_database(self._config)
        with _first_contact:
            import mlflow  # in this thread, while the first stage starts

            self._mlflow = mlflow
            if database and not database.exists():
                _create_store(database)
            self._client = self._mlflow.MlflowClient(self._uri, self._uri)
            if found := self._client.get_experiment_by_name(self._config.experiment):
                if found.lifecycle_stage != "active":
                    raise ExperimentDeleted(
                        f"The MLflow experiment `{found.name}` has been deleted, and takes no records. Give another "
                        f"--mlflow.experiment, or restore it: mlflow experiments restore -x {found.experiment_id}"
                    )
                return str(found.experiment_id)
            # MLflow's default is the working directory, which under Ray may be a temporary one.
            beside = database.parent if database else data_home()
            artifacts = None if is_server(self._config) else (beside / ARTIFACTS).as_uri()
            return str(self._client.create_experiment(self._config.experiment, artifacts))

    def _attach(self) -> None:
        experiment, tags = self._experiment(), {"raykto.run": self._uid}
        if self._parent:
            if not self._parent.run_id:
                raise ConnectionError
            tags["mlflow.parentRunId"] = self._parent.run_id
        found = self._client.search_runs([experiment], f"tags.`raykto.run` = '{self._uid}'", max_results=1)
        run = found[0] if found else self._client.create_run(experiment, tags=tags, run_name=masked(self._name))
        for name in run.data.metrics:
            if not name.startswith(_TOTALS):
                self._delivered[name] = {each.step for each in self._client.get_metric_history(run.info.run_id, name)}
        self.run_id = run.info.run_id

    def _send_metrics(self) -> None:
        while batch := [self._metrics[at] for at in range(min(1000, len(self._metrics)))]:
            # Steps that are trained again after a restart are not logged again.
            new = {
                (name, step): (name, value, when, step)
                for name, value, when, step in batch
                if step not in self._delivered.get(name, ())
            }
            entities = [self._mlflow.entities.Metric(*each) for each in new.values()]
            self._work_off(deque([partial(self._client.log_batch, self.run_id, metrics=entities)]))
            for name, step in new:
                self._delivered.setdefault(name, set()).add(step)
            for _ in batch:
                self._metrics.popleft()

    def _work_off(self, calls: deque[Callable[[], None]]) -> None:
        while calls:
            try:
                calls[0]()
            except Exception as error:
                if not (_is_permanent(error) and self.run_id):
                    raise
                log.warning("MLflow refused a record: %s", str(error).splitlines()[0])
            calls.popleft()

    def _deliver(self) -> None:
        while True:
            try:
                self._work_off(self._calls)
                self._send_metrics()
                self._work_off(self._files)
                self._failing = self._refused = False
            except ExperimentDeleted as error:
                if not (self._refused or self._parent):
                    log.warning("%s", error)
                self._refused = True
            except Exception as error:
                if not self._failing and (str(error) or self.run_id):
                    what = "cannot be reached" if self._calls or self._metrics else "cannot store files"
                    log.warning("MLflow %s; its records will follow later. %s", what, excerpt(str(error), 200))
                self._failing = True
            self._wake.wait(2)
            self._wake.clear()

    def metrics(self, values: dict[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        self._metrics.extend((name, value, now, step) for name, value in values.items() if name != "step")

    def parameters(self, values: Settings) -> None:
        """MLflow refuses to change a parameter, so one that it has stands."""

        def send() -> None:
            known = self._client.get_run(self.run_id).data.params
            new = [
                self._mlflow.entities.Param(name, masked(str(value))[:6000])
                for name, value in values.items()
                if name not in known
            ]
            self._client.log_batch(self.run_id, params=new)

        self._calls.append(send)

    def tags(self, values: Settings) -> None:
        def send() -> None:
            tags = [self._mlflow.entities.RunTag(name, masked(str(value))[:5000]) for name, value in values.items()]
            self._client.log_batch(self.run_id, tags=tags)

        self._calls.append(send)

    def dataset(self, name: str, digest: str, context: str) -> None:
        def send() -> None:
            entities, place = self._mlflow.entities, masked(name)
            dataset = entities.Dataset(place[-500:], digest, "local", json.dumps({"uri": place}))
            role = entities.InputTag("mlflow.data.context", context)
            self._client.log_inputs(self.run_id, [entities.DatasetInput(dataset, [role])])

        self._calls.append(send)

    def text(self, name: str, content: str) -> None:
        self._files.append(lambda: self._client.log_text(self.run_id, masked(content), name))

    def table(self, name: str, rows: Sequence[Mapping[str, object]]) -> None:
        def send() -> None:
            if name not in {each.path for each in self._client.list_artifacts(self.run_id)}:  # it would append
                self._client.log_table(self.run_id, {key: masked([row[key] for row in rows]) for key in rows[0]}, name)

        self._files.append(send)

    def register(self, model: Path, name: str, requirements: list[str]) -> str:
        """Unlike the others, this waits. Return the URI that loads the model."""
        for tracker in filter(None, (self._parent, self)):
            tracker.flush()
        if not self.run_id:
            raise ConnectionError("MLflow does not have the run.")
        versions = [
            each for each in self._client.search_model_versions(f"run_id = '{self.run_id}'") if each.name == name
        ]
        if not versions:
            with tempfile.TemporaryDirectory() as scratch:
                packed = f"{scratch}/packed"
                self._mlflow.transformers.save_model(
                    str(model), packed, task="text-generation", pip_requirements=requirements
                )
                self._client.log_artifacts(self.run_id, packed, "model")
            with suppress(self._mlflow.MlflowException):  # it exists; any other cause fails the next call too
                self._client.create_registered_model(name)
            source = f"{self._client.get_run(self.run_id).info.artifact_uri}/model"
            versions = [self._client.create_model_version(name, source, self.run_id)]
        return f"models:/{name}/{versions[0].version}"

    def status(self, status: str) -> None:
        def send() -> None:
            self._send_metrics()
            if status == "running":
                self._client.update_run(self.run_id, STATUSES[status])
            else:
                self._client.set_terminated(self.run_id, STATUSES[status])

        self._calls.append(send)
        self._wake.set()

    def flush(self) -> bool:
        """Wait while the server takes records, and say whether it has them all."""
        self._wake.set()
        deadline = time.monotonic() + PATIENCE
        while self._calls or self._metrics or self._files:
            if self._refused or (self._failing and time.monotonic() > deadline):
                return False
            time.sleep(0.05)
        return True
