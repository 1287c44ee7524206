"""A job's trials: one for each combination of a sweep's values, or else the job itself."""

from dataclasses import dataclass
from itertools import product

from raykto.orchestrator.request import Request
from raykto.workers.config import Sweep
from raykto.workers.errors import UsageError
from raykto.workers.storage import Location


@dataclass(frozen=True)
class TrialSpec:
    request: Request
    folder: Location


def trials_of(request: Request, output: Location) -> list[TrialSpec]:
    lists = request.config.sweep.lists
    if not lists:
        return [TrialSpec(request, output)]
    for name in lists:
        if not (hasattr(request.config, name) or hasattr(request.objective, name)):
            raise UsageError(f"--sweep.{name}: {request.objective.name} has no such option.")
    trials = []
    for values in product(*lists.values()):
        changes = dict(zip(lists, values, strict=True))
        folder = output / "trials" / ",".join(f"{name}={value}" for name, value in changes.items())
        trial = request.changed(**changes, sweep=Sweep(), output=str(folder))
        trial.config.check()
        trial.objective.check()
        trials.append(TrialSpec(trial, folder))
    return trials
