"""The whole job: read, prepare, score the reference, train. Stages return values, and `run` records them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from raykto.orchestrator.cluster.connection import connected
from raykto.orchestrator.data.summary import describe
from raykto.orchestrator.logs import log
from raykto.orchestrator.planning.inputs import Inputs
from raykto.orchestrator.planning.job_plan import JobPlan, plan_job, read_shapes
from raykto.orchestrator.planning.preflight import preflight
from raykto.orchestrator.reporting.result import Result
from raykto.orchestrator.run.lifecycle import opened
from raykto.orchestrator.run.run import Run
from raykto.orchestrator.stages.prepare import Prepared, prepare
from raykto.orchestrator.stages.read import read
from raykto.orchestrator.stages.score import Scores, Scoring
from raykto.orchestrator.stages.train import train


def run_job(inputs: Inputs) -> Result:
    with opened(inputs) as run:
        if not run.top.succeeded:
            with planned(inputs) as (prepared, plan):
                run.begin(prepared)
                _score_and_train(run, plan)
        if lost := run.to_save_again():
            with planned(inputs) as (_, plan):
                job = replace(plan.job(lost[0], plan.data, "", run.lock.token), only_saves=lost[1])
                run.saved_again(train([job], plan.data, plan.placement, run.stop))
    return run.top.result


@contextmanager
def planned(inputs: Inputs) -> Iterator[tuple[Prepared, JobPlan]]:
    """A dry run goes this far. The cluster lasts as long as the block."""
    readings = read(inputs)
    reading_shapes = ThreadPoolExecutor(1).submit(read_shapes, inputs)  # while Ray starts
    with connected(inputs.request.config.verbose):
        shapes = reading_shapes.result()
        resources = preflight(inputs)
        prepared = prepare(inputs, readings, resources)
        log.info("\n".join(describe(prepared.data, prepared.rows, inputs.request)))
        yield prepared, plan_job(inputs, shapes, prepared.data, resources)


def _score_and_train(run: Run, plan: JobPlan) -> None:
    if plan.scoring is None:
        return _train(run, plan, None)
    scoring = Scoring(plan.scoring, plan.data, plan.inputs.cache, pinned=run.engine)
    is_own_reference = plan.inputs.reference is plan.inputs.model  # then the first step checks the scores
    with_scores = partial(_train, run, plan)
    return scoring.score_for(with_scores, plan.sequences_to_score(), check_cached=not is_own_reference)


def _train(run: Run, plan: JobPlan, scores: Scores | None) -> None:
    data, identity = plan.data, ""
    if scores:
        run.scored(scores)
        data, identity = data.with_reference(scores.table.summed), scores.identity
    jobs = [plan.job(trial, data, identity, run.lock.token) for trial in run.unfinished()]
    run.trained(train(jobs, data, plan.placement, run.stop), plan)
