"""Uploads of a finished model: to MLflow's registry, and to the Hub."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raykto.orchestrator.reporting.lineage import requirements
from raykto.orchestrator.reporting.tracking import Tracker
from raykto.workers.errors import RunError, UsageError
from raykto.workers.storage import Location


@contextmanager
def _uploading(model: Location, what: str) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory() as scratch:
            yield model.fetch(scratch)
    except UsageError:
        raise
    except Exception as error:  # the clients have a dozen kinds, and they all mean this
        raise RunError(f"The model is saved, but {what} failed; run the same command to try again. {error}") from None


def register_model(model: Location, name: str, tracker: Tracker) -> str:
    """Return the URI that loads it."""
    with _uploading(model, "registering it") as folder:
        if (folder / "adapter_config.json").exists():
            raise UsageError("--mlflow.register_model needs whole weights, and this run saved an adapter.")
        return tracker.register(folder, name, requirements())


def push_to_hub(model: Location, repository: str) -> None:
    from huggingface_hub import HfApi

    with _uploading(model, "the upload") as folder:
        hub = HfApi()
        hub.create_repo(repository, private=True, exist_ok=True)
        hub.upload_folder(repo_id=repository, folder_path=folder)
