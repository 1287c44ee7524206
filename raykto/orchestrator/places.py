"""Where raykto keeps things, and under which names."""

import os
import re
from pathlib import Path

RAY_WORKING_DIR = "/runtime_resources/working_dir_files/"
ARTIFACTS = "mlflow-artifacts"  # beside a local MLflow store
# In an output folder. `run.json` is written first, and claims the others.
OUTPUT_FILES = (
    "model", "best_model", "checkpoints", "trials", "metrics.jsonl", "eval.jsonl", "rejects.jsonl", "config.yaml",
    "report.html", "report-without-text.html", "result.json", "run.json",
)  # fmt: skip
CACHE_FILE = re.compile(
    r"(?:sources|records|conversations|tokens|truncated|rejected|(?:token-)?scores/[^/]+)/"
    r"(?P<key>[0-9a-f]{32})\.(?:json|[0-9a-f]{8}(?P<size>[0-9a-f]+)\.arrow)"
)


def _user_folder(variable: str, fallback: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / fallback, "raykto")


def data_home() -> Path:
    return _user_folder("XDG_DATA_HOME", ".local/share")


def default_cache() -> str:
    return str(_user_folder("XDG_CACHE_HOME", ".cache"))


def create_private(folder: Path) -> None:
    """For a folder that will hold users' text. One that exists keeps its mode, which is how a team shares it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
