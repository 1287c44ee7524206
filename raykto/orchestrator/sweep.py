"""A sweep: every combination of the listed values, as trials under one run."""

from itertools import product

from raykto.orchestrator.run import Run
from raykto.workers.config import Sweep
from raykto.workers.errors import UsageError
from raykto.workers.training.merit import merit


def trials_of(run: Run) -> list[Run]:
    request, lists = run.request, run.request.config.sweep.lists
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
    results = {trial.output.folder.name: trial.result for trial in run.trials if trial.succeeded}
    merits = {name: merit(run.request.objective, result["best"]) for name, result in results.items()}
    ranked = sorted(results, key=lambda name: -merits[name])
    name, best = ranked[0], results[ranked[0]]
    model = f"trials/{name}/{best['best']['model']}"
    run.result |= {key: best[key] for key in ("steps", "evaluation", "samples")}
    run.result |= {"best_trial": name, "best": best["best"] | {"model": model}, "model": model}
    run.result["trials"] = {name: results[name]["best"] for name in ranked}
    run.result["diverged_trials"] = [trial.output.folder.name for trial in run.trials if not trial.succeeded]
    run.warn(best["warnings"], quietly=True)
    if tied := [other for other in ranked[1:] if merits[other] == merits[name]]:
        run.warn({"tie": f"{name} ties with {'; '.join(tied)}. More held-out data would tell them apart."}, True)
