"""Keeps two jobs out of one output."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from raykto.orchestrator.run.lease import Lease, busy
from raykto.workers.errors import UsageError
from raykto.workers.storage import LeaseToken, Location


class Lock(Protocol):
    token: LeaseToken | None  # for workers to check, where a lock can be lost

    def acquire(self) -> None: ...

    def require(self) -> None:
        """Raise LeaseLost if another job has taken the output."""

    def release(self) -> None: ...


class FileLock:
    """The kernel releases it when the driver dies, however it dies."""

    token: LeaseToken | None = None

    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def acquire(self) -> None:
        Path(self._folder.path).mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open((self._folder / ".lock").path, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            self.release()
            raise busy(self._folder) from None

    def require(self) -> None:
        """It is held until it is released."""

    def release(self) -> None:
        os.close(self._descriptor)


@contextmanager
def locked(folder: Location, on_loss: Callable[[], None]) -> Iterator[Lock]:
    lock: Lock = FileLock(folder) if folder.is_local else Lease(folder, on_loss)
    try:
        lock.acquire()
    except OSError as error:
        raise UsageError(f"Cannot write to --output {folder}: {error}") from None
    try:
        yield lock
    finally:
        lock.release()
