"""Keeps two jobs out of one output."""

import fcntl
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from raykto.orchestrator.logs import log
from raykto.workers.errors import UsageError
from raykto.workers.storage import Location

HEARTBEAT = 2.0  # seconds
LEASE = 6 * HEARTBEAT


def _busy(folder: Location) -> UsageError:
    return UsageError(f"Another job is running in {folder}. Wait for it, or give another --output.")


@contextmanager
def _file_lock(folder: Location) -> Iterator[None]:
    """The kernel releases it when the driver dies, however it dies."""
    Path(folder.path).mkdir(parents=True, exist_ok=True)
    descriptor = os.open((folder / ".lock").path, os.O_RDWR | os.O_CREAT)
    try:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise _busy(folder) from None
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _lease(folder: Location) -> Iterator[None]:
    """An object store has no locks. The holder keeps rewriting a file; one that stops changing is a dead job's."""
    file, owner, released = folder / ".lock", uuid.uuid4().hex, threading.Event()

    def read() -> str:
        return file.read().decode() if file.exists() else ""

    def renew() -> None:
        file.write(f"{owner} {time.time()}".encode())

    def keep_renewing() -> None:
        while not released.wait(HEARTBEAT):
            with suppress(OSError):
                renew()

    if found := read():
        log.info("%s has a lock; watching whether its job is alive.", folder)
        for _ in range(int(LEASE)):
            time.sleep(1)
            if read() not in (found, ""):
                raise _busy(folder)
    renew()
    time.sleep(1)  # of two jobs that start together, the later writer wins
    if not read().startswith(owner):
        raise _busy(folder)
    thread = threading.Thread(target=keep_renewing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()
        file.delete()


@contextmanager
def locked(folder: Location) -> Iterator[None]:
    lock = _file_lock(folder) if folder.is_local else _lease(folder)
    try:
        lock.__enter__()
    except OSError as error:
        raise UsageError(f"Cannot write to --output {folder}: {error}") from None
    try:
        yield
    finally:
        lock.__exit__(None, None, None)
