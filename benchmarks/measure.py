"""Wall time and peak memory of a command and all its child processes."""

import contextlib
import os
import subprocess
import time

import psutil


def measure(command, log, env=None):
    """Memory is resident memory, sampled four times a second; pages that processes share count in each."""
    peak_total = peak_process = 0
    started = time.perf_counter()
    with open(log, "w") as stream:
        process = psutil.Popen(command, stdout=stream, stderr=subprocess.STDOUT, env={**os.environ, **(env or {})})
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes = [member.memory_info().rss for member in (process, *process.children(recursive=True))]
                peak_total, peak_process = max(peak_total, sum(sizes)), max(peak_process, *sizes)
            time.sleep(0.25)
    if process.returncode:
        raise SystemExit(f"{command[:4]} exited with {process.returncode}:\n{log.read_text()[-3000:]}")
    return {"wall": time.perf_counter() - started, "peak_gb": peak_total / 1e9, "process_gb": peak_process / 1e9}
