"""The job's logger, and progress bars in it."""

import logging
import time

log = logging.getLogger("raykto")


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
