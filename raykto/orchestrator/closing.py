"""What follows a successful run: the upload that was asked for, and the summary."""

import tempfile
from textwrap import shorten

from raykto.orchestrator.logs import duration, log
from raykto.orchestrator.run import Run
from raykto.orchestrator.tracking import dashboard
from raykto.workers.errors import RunError


def push_to_hub(run: Run) -> None:
    repository = run.request.config.push_to_hub
    if not repository or run.result.get("pushed_to") == repository:
        return
    from huggingface_hub import HfApi

    try:
        hub = HfApi()
        hub.create_repo(repository, private=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            hub.upload_folder(repo_id=repository, folder_path=(run.output.folder / run.result["model"]).fetch(scratch))
    except Exception as error:  # the client has a dozen kinds, and they all mean this
        raise RunError(
            f"The model is saved, but the upload failed; run the same command to try again. {error}"
        ) from None
    run.result["pushed_to"] = repository
    run.output.write("result.json", run.result)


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
    for name, best in (result.get("trials") or ({"best": result["best"]} if "best" in result else {})).items():
        figures = "  ".join(f"{key} {best[key]:.4f}" for key in ("eval/auc", "eval/loss") if key in best)
        log.info("  %s: %s at step %d%s", name, figures, best["step"], "  <- best" * (name == result.get("best_trial")))
    log.info("  Model:      %s", folder / result["model"])
    if result.get("best", result)["model"] != result["model"]:
        log.info("  Best model: %s", folder / result["best"]["model"])
    log.info(
        "  Report:     %s",
        (folder / "trials" / result["best_trial"] if "best_trial" in result else folder) / "report.html",
    )
    log.info("  Dashboard:  %s", dashboard(run.request.config.mlflow))
