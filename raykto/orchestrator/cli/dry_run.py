"""`--dry_run`: the plan of a job, in words."""

from typing import TypedDict

from raykto.orchestrator.data.sharing import Sharing
from raykto.orchestrator.logs import log
from raykto.orchestrator.pipeline import planned
from raykto.orchestrator.planning.inputs import Inputs
from raykto.orchestrator.planning.job_plan import JobPlan
from raykto.orchestrator.planning.sweeps import TrialSpec
from raykto.orchestrator.reporting.stores import tracking_uri
from raykto.orchestrator.run.output import Output
from raykto.orchestrator.run.record import Record
from raykto.orchestrator.stages.prepare import Prepared
from raykto.orchestrator.stages.score import Scoring
from raykto.workers.model.sizing.memory import GB
from raykto.workers.training.batches import Batches


class Planned(TypedDict):
    status: str
    steps: int
    tokens: int
    memory_gb: float
    budget: int
    checkpointing: bool
    sharded: bool


def _prepare_line(prepared: Prepared, plan: JobPlan) -> str:
    state = "cached" if prepared.cached else "not cached, so done now"
    actors = min(prepared.shards, plan.resources.cpus)
    return f"{state}, in {prepared.seconds:.1f} s: {prepared.shards} shards, up to {actors} x (1 CPU)"


def _reference_line(plan: JobPlan) -> str:
    if plan.scoring is None:
        return "not needed"
    scoring = Scoring(plan.scoring, plan.data, plan.inputs.cache)
    table, share = scoring.cached(plan.sequences_to_score()), plan.scoring.share(scoring.engine)
    missing = len(table.missing(table.slots))
    state = f"{missing:,} of {len(table.slots):,} sequences to score" if missing else "cached"
    memory = plan.scoring.memory / max(1, share.gpus)
    return f"{state}: {scoring.engine} on {share}, about {memory / GB:.1f} GB per device"


def _show(prepared: Prepared, plan: JobPlan) -> Planned:
    config, shape = plan.inputs.request.config, plan.footprint.shape
    share, fit = plan.placement.share, plan.placement.fit
    steps, sharing = Batches(len(plan.data.train), config).steps, Sharing.count(plan.data, config)
    peak = plan.footprint.training(fit, share.count, min(fit.budget, -(-sharing.largest_step // share.count)))
    how = "FSDP2" if fit.sharded else "DDP" if share.count > 1 else "one worker"
    checkpointing = "on" if fit.checkpointing else "off"
    lines = [
        f"\nPlan for {shape.architecture}, {shape.parameters:,} parameters, {plan.footprint.precision}",
        f"prepare    {_prepare_line(prepared, plan)}",
        f"reference  {_reference_line(plan)}",
        f"train      {steps:,} steps, about {sharing.shared:,} tokens, on {share}, {how}",
        f"           micro-batches of {fit.budget:,} tokens, activation checkpointing {checkpointing}",
        f"           about {peak / GB:.1f} GB per device, of {share.memory / GB:.1f} GB",
    ]
    if len(plan.inputs.trials) > 1:
        lines.append(f"           {len(plan.inputs.trials)} trials, {plan.placement.side_by_side} at a time")
    log.info("%s\nNothing was scored or trained.", "\n".join(lines))
    return Planned(
        status="planned",
        steps=steps,
        tokens=sharing.shared,
        memory_gb=peak / GB,
        budget=fit.budget,
        checkpointing=fit.checkpointing,
        sharded=fit.sharded,
    )


def dry_run(inputs: Inputs) -> Planned:
    """It refuses what the job would refuse, and leaves the output alone."""
    tracking_uri(inputs.request.config.mlflow)
    for spec in (TrialSpec(inputs.request, inputs.output), *inputs.trials):
        Record(inputs, spec.request, Output(spec.folder))
    with planned(inputs) as (prepared, plan):
        return _show(prepared, plan)
