"""A parsed request becomes a job or a dry run. Importing this is what takes seconds."""

from raykto.orchestrator.cli.dry_run import Planned, dry_run
from raykto.orchestrator.cli.summary import show_summary
from raykto.orchestrator.cluster.connection import configure
from raykto.orchestrator.pipeline import run_job
from raykto.orchestrator.reporting.result import Result
from raykto.orchestrator.request import Request
from raykto.orchestrator.run.stored_settings import find_inputs


def launch(request: Request) -> Result | Planned:
    configure()
    inputs = find_inputs(request)
    inputs.cache.create()
    if request.config.dry_run:
        return dry_run(inputs)
    result = run_job(inputs)
    show_summary(result, inputs)
    return result
