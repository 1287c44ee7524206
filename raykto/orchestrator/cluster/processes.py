"""The one place that ends leftover processes. It takes only descendants of this process."""

from collections.abc import Iterable
from contextlib import suppress

import psutil


def children() -> set[psutil.Process]:
    return set(psutil.Process().children())


def with_descendants(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Ask before their parents end, since an orphan is no longer found."""
    found = []
    for process in processes:
        with suppress(psutil.Error):
            found += [process, *process.children(recursive=True)]
    return found


def end(processes: list[psutil.Process], patience: float) -> None:
    """Wait up to `patience` seconds for them to be gone, and their memory with them."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=patience)
