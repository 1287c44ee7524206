"""What follows a successful run: the uploads that were asked for, and the summary."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from textwrap import shorten

from raykto.orchestrator.lineage import requirements
from raykto.orchestrator.logs import duration, log
from raykto.orchestrator.run import Run
from raykto.orchestrator.tracking import dashboard
from raykto.workers.errors import RunError, UsageError


@contextmanager
def _uploading(run: Run, what: str) -> Iterator[Path]:
    """A local folder with the best model, or the last where nothing was held out."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            yield (run.output.folder / run.result.get("best", run.result)["model"]).fetch(scratch)
    except UsageError:
        raise
    except Exception as error:  # the clients have a dozen kinds, and they all mean this
        raise RunError(f"The model is saved, but {what} failed; run the same command to try again. {error}") from None
    run.output.write("result.json", run.result)


def register_model(run: Run) -> None:
    if name := run.request.config.mlflow.register_model:
        with _uploading(run, "registering it") as folder:
            if (folder / "adapter_config.json").exists():
                raise UsageError("--mlflow.register_model needs whole weights, and this run saved an adapter.")
            trained = next((each for each in run.trials if each.output.folder.name == run.result["best_trial"]), run)
            run.result["registered_as"] = trained.publisher.tracker.register(folder, name, requirements())


def push_to_hub(run: Run) -> None:
    repository = run.request.config.push_to_hub
    if repository and run.result.get("pushed_to") != repository:
        from huggingface_hub import HfApi

        with _uploading(run, "the upload") as folder:
            hub = HfApi()
            hub.create_repo(repository, private=True, exist_ok=True)
            hub.upload_folder(repo_id=repository, folder_path=folder)
            run.result["pushed_to"] = repository


def show_summary(run: Run) -> None:
    result, folder = run.result, run.output.folder
    for sample in result.get("samples", ()):
        prompt = " ".join(sample["prompt"].split())
        log.info("\n> %s", prompt if len(prompt) <= 110 else f"...{prompt[-110:]}")
        for when in ("before", "after"):
            log.info("  %-7s %s", f"{when}:", shorten(sample[when], 200, placeholder=" ..."))
    times = ", ".join(
        f"{name} {'cached' if stage.get('cached') else duration(stage['seconds'])}"
        for name, stage in result["stages"].items()
    )
    log.info("\nSucceeded: %s steps on %s examples (%s).", f"{result['steps']:,}", f"{result['rows']['kept']:,}", times)
    if result.get("stopped_early"):
        log.info("It stopped early, as evaluations no longer improved.")
    shown = dict.fromkeys((run.request.objective.best_by, "eval/loss"))
    for name, best in (result.get("trials") or ({"best": result["best"]} if "best" in result else {})).items():
        figures = "  ".join(f"{key} {best[key]:.4f}" for key in shown if key in best)
        log.info("  %s: %s at step %d%s", name, figures, best["step"], "  <- best" * (name == result.get("best_trial")))
    for name in result.get("diverged_trials", ()):
        log.info("  %s: diverged", name)
    for text in result["warnings"].values():
        log.info("  Health:     %s", text)
    log.info("  Model:      %s", folder / result["model"])
    if result.get("best", result)["model"] != result["model"]:
        log.info("  Best model: %s", folder / result["best"]["model"])
    for key, label in (("registered_as", "Registered:"), ("pushed_to", "On the Hub:")):
        if key in result:
            log.info("  %s %s", label, result[key])
    log.info(
        "  Report:     %s",
        (folder / "trials" / result["best_trial"] if "best_trial" in result else folder) / "report.html",
    )
    log.info("  Dashboard:  %s", dashboard(run.request.config.mlflow))
