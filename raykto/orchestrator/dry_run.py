"""`--dry_run`: the plan of a job, in words."""

from typing import Any

from raykto.orchestrator.data import Data
from raykto.orchestrator.logs import log
from raykto.orchestrator.planning import Arrangement
from raykto.orchestrator.resources import Resources
from raykto.orchestrator.sharing import Sharing
from raykto.workers.model.sizing.memory import GB
from raykto.workers.training.batches import Batches


def show_plan(
    plan: Arrangement, data: Data, prepared: dict[str, Any], resources: Resources, trials: int
) -> dict[str, Any]:
    config, share, fit, shape = plan.inputs.request.config, plan.share, plan.fit, plan.footprint.shape
    log.info("\nPlan for %s, %s parameters, %s", shape.architecture, f"{shape.parameters:,}", plan.footprint.precision)
    state = f"{'cached' if prepared['cached'] else 'not cached, so done now'}, in {prepared['seconds']:.1f} s"
    log.info(
        "prepare    %s: %d shards, up to %d x (1 CPU)",
        state,
        prepared["shards"],
        min(prepared["shards"], resources.cpus),
    )
    if reference := plan.reference:
        engine = reference.engines[0]
        missing, pool = reference.missing(engine), reference.share(engine)
        state = f"{len(missing):,} of {len(reference.wanted):,} sequences to score"
        memory = f"about {reference.memory() / max(1, pool.gpus) / GB:.1f} GB per device"
        log.info("reference  %s: %s on %s, %s", state if len(missing) else "cached", engine, pool, memory)
    else:
        log.info("reference  not needed")
    batches = Batches(len(data.train), config)
    sharing = Sharing.count(data, config)
    peak = plan.footprint.training(fit, share.count, min(fit.budget, -(-sharing.largest_step // share.count)))
    tokens = sharing.shared
    how = "FSDP2" if fit.sharded else "DDP" if share.count > 1 else "one worker"
    log.info("train      %s steps, about %s tokens, on %s, %s", f"{batches.steps:,}", f"{tokens:,}", share, how)
    redo = "on" if fit.checkpointing else "off"
    log.info("           micro-batches of %s tokens, activation checkpointing %s", f"{fit.budget:,}", redo)
    log.info("           about %.1f GB per device, of %.1f GB", peak / GB, share.memory / GB)
    if trials > 1:
        log.info("           %d trials, %d at a time", trials, plan.side_by_side)
    log.info("Nothing was scored or trained.")
    return {"status": "planned", "steps": batches.steps, "tokens": tokens, "memory_gb": peak / GB, **vars(fit)}
