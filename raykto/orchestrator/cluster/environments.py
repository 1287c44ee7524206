"""How each kind of process manages its memory. An allocator can be chosen only before a process starts."""

import gc
import os
from pathlib import Path

RuntimeEnv = dict[str, dict[str, str]]
# Freed tensors stay with the process, in huge pages, or each step would pay for its memory again.
KEEP_PAGES = "narenas:1,thp:always,dirty_decay_ms:-1,oversize_threshold:0,lg_extent_max_active_fit:64"


def collect_seldom() -> None:
    """Python otherwise spends a sixth of importing torch, and some of each step, looking for garbage."""
    gc.set_threshold(50_000)


def _unless_set(**variables: str) -> dict[str, str]:
    return {name: os.environ.get(name, value) for name, value in variables.items()}


def _jemalloc() -> dict[str, str]:
    """Ray ships it. glibc's allocator is slower for a tokenizer's many strings, and leaves gaps between tensors."""
    import ray

    library = Path(ray.__file__).parent / "core/libjemalloc.so"
    return _unless_set(LD_PRELOAD=str(library)) if library.exists() else {}


def cpu_allocator() -> dict[str, str]:
    return _jemalloc() | _unless_set(MALLOC_CONF=KEEP_PAGES)


def worker_environment(gpu: bool, threads: int) -> RuntimeEnv:
    allocator = _unless_set(PYTORCH_ALLOC_CONF="expandable_segments:True") if gpu else cpu_allocator()
    return {"env_vars": allocator | {"OMP_NUM_THREADS": str(threads)}}


def tokenizer_environment() -> RuntimeEnv:
    return {"env_vars": _jemalloc() | {"TOKENIZERS_PARALLELISM": "false"}}


def scorer_environment(engine: str, gpu: bool, threads: int) -> RuntimeEnv:
    if engine == "vllm":
        return {"env_vars": {"VLLM_NO_USAGE_STATS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}}
    return worker_environment(gpu, threads)
