"""Fills in a sweep's result from its trials."""

from raykto.orchestrator.run.record import Record
from raykto.workers.training.merit import merit


def name_best(sweep: Record, trials: list[Record]) -> None:
    results = {trial.output.folder.name: trial.result for trial in trials if trial.succeeded}
    merits = {name: merit(sweep.request.objective, result["best"]) for name, result in results.items()}
    ranked = sorted(results, key=lambda name: -merits[name])
    name, best = ranked[0], results[ranked[0]]
    model = f"trials/{name}/{best['best']['model']}"
    sweep.result |= {
        "steps": best["steps"],
        "evaluation": best["evaluation"],
        "samples": best["samples"],
        "best_trial": name,
        "best": best["best"] | {"model": model},
        "model": model,
        "trials": {other: results[other]["best"] for other in ranked},
        "diverged_trials": [trial.output.folder.name for trial in trials if not trial.succeeded],
    }
    sweep.warn(best["warnings"], quietly=True)
    tied = [other for other in ranked[1:] if merits[other] == merits[name]]
    if tied:
        sweep.warn({"tie": f"{name} ties with {'; '.join(tied)}. More held-out data would tell them apart."}, True)
