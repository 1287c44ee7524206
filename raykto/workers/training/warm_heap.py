"""Takes a CPU worker's first page faults while it is still importing and loading, on an otherwise idle core."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

BLOCK = 1 << 27


@contextmanager
def warming_heap(size: float) -> Iterator[None]:
    """Touch up to `size` bytes until the block ends. The worker's allocator keeps them for the first step."""
    blocks: list[np.ndarray] = []
    done = threading.Event()

    def touch() -> None:
        while len(blocks) < size // BLOCK and not done.is_set():
            blocks.append(np.empty(BLOCK, np.uint8))
            ctypes.memset(blocks[-1].ctypes.data, 0, BLOCK)  # without the GIL

    thread = threading.Thread(target=touch)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        blocks.clear()
