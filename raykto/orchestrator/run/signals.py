"""SIGTERM and Ctrl-C. The status is recorded first: `ray job stop` sends SIGKILL three seconds later."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from raykto.orchestrator.logs import log


class Stop:
    def __init__(self) -> None:
        self._asked_at: float | None = None
        self._deferred = self._handling = self._aborted = False

    @property
    def asked(self) -> bool:
        return self._asked_at is not None

    @property
    def since(self) -> float:
        return 0.0 if self._asked_at is None else time.monotonic() - self._asked_at

    @contextmanager
    def handled(self, record: Callable[[], None]) -> Iterator[None]:
        def handle(number: int, frame: Any) -> None:
            if self._aborted:
                raise KeyboardInterrupt
            if not self.asked:
                self._asked_at = time.monotonic()
                record()
                if self._deferred:
                    log.info("Stopping after this step, with a checkpoint. Signal again to stop at once.")
                    return
            elif self.since < 1:  # one Ctrl-C can arrive twice: from the terminal, and from a parent
                return
            raise KeyboardInterrupt

        previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
        self._handling = True
        try:
            yield
        finally:
            self._handling = False
            for number, handler in previous.items():
                signal.signal(number, handler)

    def abort(self) -> None:
        """From any thread: interrupt the job at once, and record nothing."""
        self._aborted = True
        if self._handling:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Here the first signal only sets `asked`."""
        self._deferred = True
        try:
            yield
        finally:
            self._deferred = False
