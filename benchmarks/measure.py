"""Wall time and peak memory of a command and all its child processes."""

import contextlib
import os
import subprocess
import time

import psutil


def measure(command, log, env=None):
    """Memory is resident memory, sampled four times a second. In the total, a page that processes share counts once."""
    peak_total = peak_process = looked_at = 0
    started = time.perf_counter()
    with open(log, "w") as stream:
        process = psutil.Popen(command, stdout=stream, stderr=subprocess.STDOUT, env={**os.environ, **(env or {})})
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                members = process, *process.children(recursive=True)
                sizes = [member.memory_info().rss for member in members]
                peak_process = max(peak_process, *sizes)
                if sum(sizes) > 1.01 * looked_at:  # telling shared pages apart takes time from the job
                    peak_total = max(peak_total, sum(member.memory_full_info().pss for member in members))
                    looked_at = sum(sizes)
            time.sleep(0.25)
    if process.returncode:
        raise SystemExit(f"{command[:4]} exited with {process.returncode}:\n{log.read_text()[-3000:]}")
    return {"wall": time.perf_counter() - started, "peak_gb": peak_total / 1e9, "process_gb": peak_process / 1e9}
