"""The whole job: read, prepare, score the reference, train."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from raykto.orchestrator import cluster
from raykto.orchestrator.closing import push_to_hub, register_model, show_summary
from raykto.orchestrator.data import Data
from raykto.orchestrator.data_summary import describe, summarize
from raykto.orchestrator.dry_run import show_plan
from raykto.orchestrator.inputs import Inputs
from raykto.orchestrator.job_config import Request
from raykto.orchestrator.lifecycle import opened
from raykto.orchestrator.logs import log
from raykto.orchestrator.planning import Arrangement, arrange, read_shapes
from raykto.orchestrator.preflight import preflight
from raykto.orchestrator.run import Run
from raykto.orchestrator.signals import Stop
from raykto.orchestrator.stages.prepare import prepare
from raykto.orchestrator.stages.reading import read_cached
from raykto.orchestrator.stages.train import train
from raykto.orchestrator.stored_settings import find_inputs
from raykto.orchestrator.tracking import dashboard
from raykto.workers.errors import ReferenceMismatch


def run_job(request: Request) -> dict[str, Any]:
    cluster.configure()
    inputs, stop = find_inputs(request), Stop()
    with opened(inputs, stop) as run:
        if run.succeeded and not request.config.dry_run:
            log.info("%s holds this run, finished. Nothing was trained again.", inputs.output)
        elif planned := _run_stages(run, inputs, stop):
            return planned
    register_model(run)
    push_to_hub(run)
    show_summary(run)
    return run.result


def _run_stages(run: Run, inputs: Inputs, stop: Stop) -> dict[str, Any] | None:
    request, trials = inputs.request, run.trials or [run]
    with run.stage("prepare"):
        readings = [
            read_cached(source, inputs.cache, request.config, request.objective.needs) for source in inputs.sources
        ]
    shapes = ThreadPoolExecutor(1).submit(read_shapes, inputs)  # while Ray starts
    with cluster.connected(request.config.verbose):
        shapes.result()
        resources = preflight(inputs)
        with run.stage("prepare") as stage:
            data, figures = prepare(inputs, readings, resources)
            stage |= figures
            rows = summarize(data, request)
        log.info("\n".join(describe(data, rows, request)))
        plan = arrange(inputs, shapes.result(), data, resources, [trial.request for trial in trials])
        if request.config.dry_run:
            return show_plan(plan, data, stage, resources, len(trials))
        run.begin(data, rows)
        log.info("Output: %s\nDashboard: %s", inputs.output, dashboard(request.config.mlflow))
        _score_and_train(run, plan, data, stop)
    return None


def _score_and_train(run: Run, plan: Arrangement, data: Data, stop: Stop) -> None:
    """Repeats only where the policy shows an engine's scores to be wrong, and another engine is left."""
    while True:
        identity = ""
        if plan.reference:
            with run.stage("reference") as stage:
                scored = plan.reference.score(run.engine)
                stage |= {"cached": not scored.new_sequences, "engine": scored.engine, "scored": scored.new_sequences}
                stage["busy_seconds"] = round(plan.reference.busy_seconds, 2)
            data, identity = scored.data, scored.identity
        unfinished = [trial for trial in run.trials or [run] if not trial.succeeded]
        jobs = [(trial, plan.job(trial.request, trial.output.folder, data, identity)) for trial in unfinished]
        try:
            with run.stage("train"):
                return train(jobs, data, plan.share, plan.side_by_side, stop)
        except ReferenceMismatch as mismatch:
            assert plan.reference
            plan.reference.reject(scored.engine, mismatch)
