"""Launches raykto as users do, on a private cluster."""

import json
import subprocess
import sys

from benchmarks.cases import BATCH_SIZE, MAX_LENGTH
from benchmarks.fingerprint import fingerprint
from benchmarks.measure import measure

RAYKTO = [sys.executable, "-m", "raykto"]


def launch(scratch, *arguments, output="out"):
    """The cache and the MLflow store are in `scratch`, so they start cold."""
    places = ["--output", scratch / output, "--cache", scratch / "cache"]
    command = [*RAYKTO, *arguments, *places, "--mlflow.tracking_uri", f"sqlite:///{scratch}/mlflow.db"]
    figures = measure(list(map(str, command)), scratch / "log")
    result = scratch / output / "result.json"
    return figures | {"result": json.loads(result.read_text()) if result.exists() else None}


def steps_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").open()]


def trained_on(objective, options):
    command = [*RAYKTO, "inspect", "--objective", objective, "--json", *map(str, options)]
    rows = map(json.loads, subprocess.run(command, capture_output=True, check=True).stdout.splitlines())
    names = ("completion_ids", "chosen_ids", "rejected_ids", "reference_ids")
    return fingerprint((row["prompt_ids"], row[name]) for row in rows for name in names if name in row)


def run_raykto(case, model, data, scratch, *extra):
    options = ["--model", model, "--data", data, "--max_length", MAX_LENGTH, "--batch_size", BATCH_SIZE]
    extra = [*extra, *(["--lora.rank", case.lora_rank] if case.lora_rank else [])]
    if case.learning_rates:  # a sweep must evaluate, which TRL's runs do not; two of its rows are enough
        (scratch / "eval.jsonl").write_text("".join(sorted(data.read_text().splitlines(keepends=True), key=len)[:2]))
        extra += ["--sweep.learning_rate", *case.learning_rates, "--eval_data", scratch / "eval.jsonl", "--samples", 0]
    figures = launch(scratch, case.objective, *options, *extra)
    result = figures.pop("result")
    stages = result["stages"]
    in_stages = stages["reference"]["seconds"] + stages["train"]["seconds"]
    if case.learning_rates:  # trials overlap, so their steps cannot be added up
        return figures | {"trained_on": trained_on(case.objective, options), "compute": in_stages, "stages": in_stages}
    steps = steps_of(scratch / "out")
    return figures | {
        "trained_on": trained_on(case.objective, options),
        "compute": stages["reference"].get("busy_seconds", 0) + sum(step["seconds"] for step in steps),
        "stages": in_stages,
        "worker_gb": steps[-1]["memory_gb"],
        "path": result["training"]["path"],
    }
