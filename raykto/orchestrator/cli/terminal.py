"""The log as plain lines that read the same in `ray job logs`, with no secrets in them."""

import logging
import os
import sys
import warnings
from typing import TextIO

from raykto.orchestrator.logs import log
from raykto.orchestrator.masking import for_terminal


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + for_terminal(super().format(record))


def set_up(verbose: bool, stream: TextIO | None = None) -> None:
    handler = logging.StreamHandler(stream or sys.stdout)
    handler.setFormatter(_Formatter())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not verbose:
        warnings.simplefilter("ignore")
        quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}
        quiet |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error", "MLFLOW_LOGGING_LEVEL": "ERROR"}
        os.environ.update(quiet | os.environ)
