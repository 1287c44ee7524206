"""The last lines of a job that succeeded."""

from textwrap import shorten

from raykto.orchestrator.logs import duration, log
from raykto.orchestrator.masking import masked
from raykto.orchestrator.planning.inputs import Inputs
from raykto.orchestrator.reporting.result import Result, best_model
from raykto.orchestrator.reporting.stores import dashboard


def _show_samples(result: Result) -> None:
    for sample in masked(result.get("samples", [])):
        prompt = " ".join(sample["prompt"].split())
        log.info("\n> %s", prompt if len(prompt) <= 110 else f"...{prompt[-110:]}")
        for when in ("before", "after"):
            log.info("  %-7s %s", f"{when}:", shorten(sample[when], 200, placeholder=" ..."))


def _show_evaluations(result: Result, best_by: str) -> None:
    only = {"best": result["best"]} if "best" in result else {}
    for name, best in result.get("trials", only).items():
        figures = "  ".join(f"{key} {best[key]:.4f}" for key in dict.fromkeys((best_by, "eval/loss")) if key in best)
        mark = "  <- best" if name == result.get("best_trial") else ""
        log.info("  %s: %s at step %d%s", name, figures, best["step"], mark)
    for name in result.get("diverged_trials", ()):
        log.info("  %s: diverged", name)


def show_summary(result: Result, inputs: Inputs) -> None:
    folder = inputs.output
    _show_samples(result)
    times = ", ".join(
        f"{name} {'cached' if stage.get('cached') else duration(stage['seconds'])}"
        for name, stage in result["stages"].items()
    )
    log.info("\nSucceeded: %s steps on %s examples (%s).", f"{result['steps']:,}", f"{result['rows']['kept']:,}", times)
    if result.get("stopped_early"):
        log.info("It stopped early, as evaluations no longer improved.")
    _show_evaluations(result, inputs.request.objective.best_by)
    for text in result["warnings"].values():
        log.info("  Health:     %s", text)
    best_trial = folder / "trials" / result["best_trial"] if "best_trial" in result else folder
    places = {
        "Model:": folder / result["model"],
        "Best model:": folder / best_model(result) if best_model(result) != result["model"] else None,
        "Registered:": result.get("registered_as"),
        "On the Hub:": result.get("pushed_to"),
        "Report:": best_trial / "report.html",
        "Dashboard:": dashboard(inputs.request.config.mlflow),
    }
    for label, place in places.items():
        if place:
            log.info("  %-11s %s", label, place)
