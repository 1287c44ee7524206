"""What raykto costs besides its arithmetic, and each of its parts alone."""

import copy
import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.cases import CASES, MAX_LENGTH, MODEL
from benchmarks.raykto_runs import RAYKTO, launch, steps_of

SMALL = replace(CASES["kto-chat-unpaired"], rows=8)
VLLM_PYTHON = Path(__file__).parent.parent / ".venv-vllm/bin/python"


def show(bench, name, measure):
    print(f"{name}: {json.dumps(bench.measured(name, measure), indent=2)}")


def seconds_of(action):
    started = time.perf_counter()
    action()
    return round(time.perf_counter() - started, 2)


def small_run(bench, scratch):
    SMALL.write_data(bench.workloads, scratch / "data.jsonl")
    return ["kto", "--model", MODEL, "--data", scratch / "data.jsonl", "--max_length", MAX_LENGTH, "--batch_size", 8]


def fixed_cost(bench):
    def measure(scratch):
        from tests.support import tiny

        model, data = tiny.save_model(scratch / "model"), tiny.write_rows(scratch / "data.jsonl", tiny.feedback(24))
        job = ["kto", "--model", model, "--data", data, "--max_steps", 1]
        figures = {state: round(launch(scratch, *job, output=state)["wall"], 1) for state in ("cold", "warm")}
        real = ["inspect", "--model", MODEL, "--data", bench.workloads / "thumbs.jsonl"]
        for name, arguments in {"--help": ["kto", "--help"], "bad option": ["kto", "--no"], "inspect": real}.items():
            figures[name] = seconds_of(lambda a=arguments: subprocess.run([*RAYKTO, *a], capture_output=True))
        return figures

    show(bench, "fixed-cost", measure)


def _estimate_and_peak(scratch, *job, output):
    figures = launch(scratch, *job, output=output)
    steps = steps_of(scratch / output)
    launch(scratch, *job, "--dry_run", output="dry")
    estimate = next(line for line in (scratch / "log").read_text().splitlines() if "GB per device, of" in line)
    return {
        "estimate_gb": float(estimate.split()[1]),
        "worker_gb": round(steps[-1]["memory_gb"], 1),
        "all_processes_gb": round(figures["peak_gb"], 1),
        "last_step_seconds": round(steps[-1]["seconds"], 1),
        "losses": [step["loss"] for step in steps],
    }


def memory(bench):
    def measure(scratch):
        job, small = [*small_run(bench, scratch), "--max_steps", 2], ["--micro_batch_tokens", 1024]
        settings = {"default": [], "small": small, "small, checkpointing": [*small, "--activation_checkpointing"]}
        return {name: _estimate_and_peak(scratch, *job, *flags, output=name) for name, flags in settings.items()}

    show(bench, "memory", measure)


def sharding(bench):
    def measure(scratch):
        job = [*small_run(bench, scratch), "--max_steps", 2, "--workers", 2, "--micro_batch_tokens", 1024]
        job += ["--activation_checkpointing"]
        return {how: _estimate_and_peak(scratch, *job, "--sharding", how, output=how) for how in ("ddp", "fsdp")}

    show(bench, "sharding", measure)


def _local_job(bench, scratch, **options):
    from tests.support import local

    SMALL.write_data(bench.workloads, scratch / "data.jsonl")
    job = local.make_job(scratch, model=MODEL, data=str(scratch / "data.jsonl"), max_length=32, **options)
    return local, replace(job, threads=os.cpu_count())


def checkpoint(bench):
    def measure(scratch):
        local, job = _local_job(bench, scratch, max_steps=2, truncation_mode="keep_end")
        saved = local.run(job, stop_after=1)["checkpoint"][0]["seconds"]
        size = sum(info.size or 0 for info in (job.output / "checkpoints").list(recursive=True).values())
        return {"gb": size / 1e9, "save_seconds": saved, "resume_seconds": local.run(job)["started"][0]["seconds"]}

    show(bench, "checkpoint", measure)


def tracking(bench):
    """CPU seconds for all that the driver records of a run with a step a second for ten minutes."""

    def measure(scratch):
        from raykto.orchestrator.cluster.placement import Share
        from raykto.orchestrator.data.summary import summarize
        from raykto.orchestrator.run.output import Output
        from raykto.orchestrator.run.record import Record
        from raykto.orchestrator.run.trial import TrialRecorder
        from raykto.workers.training.events import Ended
        from raykto.workers.training.session import Session
        from tests.support import local, tiny

        options = {"model": tiny.save_model(scratch / "model"), "eval_fraction": 0.2, "max_steps": 600}
        options |= {"data": tiny.write_rows(scratch / "data.jsonl", tiny.feedback(2000)), "batch_size": 8}
        job = local.make_job(scratch, **options)
        events = []
        Session(job, lambda event: bool(events.append(copy.deepcopy(event)))).run()
        inputs, data = local.prepare(scratch, mlflow={"tracking_uri": f"sqlite:///{scratch}/mlflow.db"}, **options)
        started, record = time.process_time(), Record(inputs, inputs.request, Output(job.output / "record"))
        record.begin(summarize(data, inputs.request))
        recorder = TrialRecorder(record, job, Share(1, 1, 0, 0), data)
        for number, event in enumerate([*events, Ended()]):
            recorder.add(event)
            if number % 2:  # MLflow gets a batch every two seconds
                record.publisher.tracker.flush()
        record.deliver()
        return {"cpu_seconds": time.process_time() - started, "share": (time.process_time() - started) / 600}

    show(bench, "tracking", measure)


def engines(bench):
    def measure(scratch):
        SMALL.write_data(bench.workloads, scratch / "data.jsonl")
        figures = {}
        for engine, python in (("torch", sys.executable), ("vllm", VLLM_PYTHON)):
            command = [python, "-m", "benchmarks.engine_side", engine, scratch / "data.jsonl"]
            lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
            figures[engine] = json.loads(next(line for line in lines if b"score_seconds" in line))  # vLLM logs here too
        return figures

    show(bench, "engines", measure)
