"""What the terminal shows: plain lines that read the same in `ray job logs`, with no secrets in them."""

import logging
import os
import re
import sys
import time
import warnings
from typing import Any, TextIO

log = logging.getLogger("raykto")

_USERINFO = re.compile(r"(?<=://)[^\s'\"?#]*:[^\s'\"]*@(?=[\w.\[-]+)|(?<=://)[^\s'\"/]+@")
_SECRET_NAME = r"[\w.-]*(?:token|secret|password|passwd|pwd|signature|credential|key|sig)[\w.-]*"
_QUERY = re.compile(rf"([?&;]{_SECRET_NAME}=)[^\s&'\"]+", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)(_KEY|_ID)?$")


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_VARIABLE.search(name):
            text = text.replace(value, "***")
    return _QUERY.sub(r"\1***", _USERINFO.sub("***@", text))


def redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: redacted(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [redacted(each) for each in value]
    return redact(value) if isinstance(value, str) else value


def printable(text: str) -> str:
    """Users' text may hold escape sequences, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + printable(redact(super().format(record)))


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


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}h{minutes % 60:02d}m" if minutes >= 60 else f"{minutes}m{rest:02d}s" if minutes else f"{rest}s"
    )


class Progress:
    """A bar with an ETA, as a new line every few seconds."""

    def __init__(self, label: str, total: int, unit: str, done: int = 0) -> None:
        self._label, self._total, self._unit, self._first = label, total, unit, done
        self._started, self._shown, self._warming_up = time.monotonic(), float("-inf"), True

    def _is_due(self, since: float) -> bool:
        now = time.monotonic()
        return now - since >= min(60, max(3, (now - self._started) / 30))

    def count(self, done: int) -> None:
        """For work whose total is not known. Quick work shows nothing."""
        if self._is_due(max(self._started, self._shown)):
            self._shown = time.monotonic()
            log.info("%s %s %s", self._label, f"{done:,}", self._unit)

    def show(self, done: int, note: str = "") -> None:
        if self._warming_up and done > self._first:  # the first result's time is mostly start-up
            self._warming_up, self._started, self._first = False, time.monotonic(), done
        if done < self._total and not self._is_due(self._shown):
            return
        now = self._shown = time.monotonic()
        filled = 20 * done // max(1, self._total)
        left = (now - self._started) * (self._total - done) / max(1, done - self._first)
        eta = f"ETA {duration(left)}" if self._first < done < self._total else ""
        bar = f"{self._label} [{'#' * filled:-<20}] {done:,}/{self._total:,} {self._unit}"
        log.info("  ".join(part for part in (bar, eta, note) if part))
