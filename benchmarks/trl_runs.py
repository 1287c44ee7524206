"""Launches TRL for a case, in a process of its own."""

import json
import sys

from benchmarks.cases import BATCH_SIZE, MAX_LENGTH, TRL_SETTINGS
from benchmarks.measure import measure

# Not a TRL setting, but it makes TRL a fifth faster on CPU, and faster than raykto's jemalloc does.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def launch(scratch, env=ALLOCATOR, **spec):
    report = scratch / "report.json"
    places = {"output": str(scratch / "out"), "cache": str(scratch / "cache"), "report": str(report)}
    spec = {"max_length": MAX_LENGTH, "batch_size": BATCH_SIZE, **places, **spec}
    figures = measure([sys.executable, "-m", "benchmarks.trl_side", json.dumps(spec)], scratch / "log", env)
    return figures | json.loads(report.read_text())


def run_trl(case, model, data, scratch, tpo_path):
    """A sweep is one process per trial, sharing TRL's reference cache."""
    env = ALLOCATOR | ({"PYTHONPATH": str(tpo_path)} if case.objective == "tpo" else {})
    runs = [
        launch(
            scratch,
            env,
            objective=case.objective,
            model=model,
            data=str(data),
            lora_rank=case.lora_rank,
            settings=TRL_SETTINGS[case.objective] | trial,
        )
        for trial in [{"learning_rate": rate} for rate in case.learning_rates] or [{}]
    ]
    # TRL's cache misses between processes here. It is credited with a hit: later trials' scoring is not counted.
    rescoring = sum(run["seconds"]["reference"] for run in runs[1:])
    return {
        "version": runs[0]["version"],
        "trained_on": runs[0]["trained_on"],
        "compute": sum(run["seconds"]["reference"] + run["seconds"]["train"] for run in runs) - rescoring,
        "wall": sum(run["wall"] for run in runs) - rescoring,
        "peak_gb": max(run["peak_gb"] for run in runs),
        "runs": [run["seconds"] for run in runs],
    }
