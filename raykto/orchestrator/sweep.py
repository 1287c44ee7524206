"""A sweep: every combination of the listed values, as trials under one run."""

from itertools import product

from raykto.orchestrator.run import Run
from raykto.workers.config import Sweep
from raykto.workers.errors import UsageError
from raykto.workers.training.merit import merit


def trials_of(run: Run) -> list[Run]:
    request = run.request
    lists = {name: list(dict.fromkeys(values)) for name, values in vars(request.config.sweep).items() if values}
    for name in lists:
        if not (hasattr(request.config, name) or hasattr(request.objective, name)):
            raise UsageError(f"--sweep.{name}: {request.objective.name} has no such option.")
    trials = []
    for values in product(*lists.values()) if lists else ():
        changes = dict(zip(lists, values, strict=True))
        folder = run.output.folder / "trials" / ",".join(f"{name}={value}" for name, value in changes.items())
        trial = request.changed(**changes, sweep=Sweep(), output=str(folder))
        trial.config.check()
        trial.objective.check()
        trials.append(Run(run.inputs, trial, folder, parent=run))
    return trials


def name_best(run: Run) -> None:
    """Fill in the parent's result from its trials."""
    ranked = sorted(run.trials, key=lambda trial: -merit(run.request.objective, trial.result["best"]))
    best, name = ranked[0].result, ranked[0].output.folder.name
    model = f"trials/{name}/{best['best']['model']}"
    run.result |= {"best_trial": name, "best": best["best"] | {"model": model}, "model": model, "steps": best["steps"]}
    run.result["trials"] = {trial.output.folder.name: trial.result["best"] for trial in ranked}
