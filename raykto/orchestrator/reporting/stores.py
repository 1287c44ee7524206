"""Which MLflow store a job uses, and whether users' text may go there."""

import os
import shlex
import sys
from pathlib import Path

from raykto.orchestrator.places import data_home
from raykto.workers.config import Mlflow
from raykto.workers.errors import UsageError
from raykto.workers.storage import Location

SQLITE = "sqlite:///"


def default_database() -> Path:
    return data_home() / "mlflow.db"


def tracking_uri(config: Mlflow) -> str:
    uri = config.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or f"{SQLITE}{default_database()}"
    if uri.startswith("file:") or not ("://" in uri or uri == "databricks"):
        raise UsageError(
            f"MLflow has no file store any more, so {uri} cannot be used. Give sqlite:///PATH or a server."
        )
    return f"{SQLITE}{Location.parse(uri.removeprefix(SQLITE))}" if uri.startswith(SQLITE) else uri


def local_database(config: Mlflow) -> Path | None:
    uri = tracking_uri(config)
    return Path(uri.removeprefix(SQLITE)) if uri.startswith(SQLITE) else None


def is_server(config: Mlflow) -> bool:
    return not tracking_uri(config).startswith(("sqlite", "postgresql", "mysql", "mssql"))


def logs_text(config: Mlflow) -> bool:
    """Even a server on loopback may be a tunnel to a shared one."""
    return local_database(config) is not None if config.log_text is None else config.log_text


def dashboard(config: Mlflow) -> str:
    if is_server(config):
        return tracking_uri(config)
    program = Path(sys.executable).with_name("mlflow")
    return shlex.join(
        [str(program) if program.exists() else "mlflow", "ui", "--backend-store-uri", tracking_uri(config)]
    )
