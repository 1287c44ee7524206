"""Where a run came from: what is recorded with it, and its model card."""

import glob
import os
import platform
from importlib import metadata
from typing import Any

import yaml

from raykto import __version__
from raykto.orchestrator.cluster.connection import job_id
from raykto.orchestrator.masking import masked
from raykto.orchestrator.places import RAY_WORKING_DIR
from raykto.orchestrator.planning.inputs import Inputs
from raykto.orchestrator.request import Request, Settings
from raykto.workers.training.metrics import Metrics

_PACKAGES = (
    "torch",
    "transformers",
    "tokenizers",
    "accelerate",
    "peft",
    "bitsandbytes",
    "vllm",
    "ray",
    "datasets",
    "mlflow",
)
_PLACES = ("model", "data", "eval_data", "output", "cache", "chat_template")
_USER_TEXT = ("sample_prompts", "template_args", "chat_template")


def versions() -> dict[str, str]:
    found = {"raykto": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return found


def requirements() -> list[str]:
    """What loads the trained model."""
    return [f"{name}=={metadata.version(name).partition('+')[0]}" for name in ("torch", "transformers")]


def tags(inputs: Inputs) -> dict[str, str]:
    submission = (
        yaml.safe_load(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("metadata", {}).get("job_submission_id")
    )
    known = {"ray.job_id": job_id(), "ray.submission_id": submission, "model.digest": inputs.model.digest}
    known |= {"model.revision": (inputs.model.adapter or inputs.model.base).commit}
    return {name: value for name, value in known.items() if value} | {
        f"version.{name}": each for name, each in versions().items()
    }


def without_text(options: Settings) -> Settings:
    return {name: value for name, value in options.items() if name not in _USER_TEXT}


def _from_anywhere(place: Any) -> Any:
    """A relative path made absolute, unless Ray is going to delete what it means here."""
    if isinstance(place, list):
        return list(map(_from_anywhere, place))
    is_here = place and (os.path.exists(place) or next(glob.iglob(place, recursive=True), None))
    return os.path.abspath(place) if is_here and RAY_WORKING_DIR not in os.getcwd() else place


def config_file(request: Request, inputs: Inputs, with_text: bool = True) -> str:
    options = request.as_yaml_tree()
    options["model_revision"] = (inputs.model.adapter or inputs.model.base).commit
    options |= {name: _from_anywhere(options[name]) for name in _PLACES}
    options["reference"]["model"] = _from_anywhere(options["reference"]["model"])
    header = f"# raykto {request.objective.name} --config config.yaml --output NEW_FOLDER\n"
    if not with_text and (left_out := [name for name in _USER_TEXT if options[name]]):
        header += f"# Without {', '.join(left_out)}, which the config.yaml in the output folder has.\n"
    shown = masked(options if with_text else without_text(options))
    return header + yaml.safe_dump(shown, sort_keys=False, allow_unicode=True)


def model_card(request: Request, inputs: Inputs, examples: int, evaluation: Metrics) -> str:
    objective, base = request.objective, inputs.model.base
    front: dict[str, Any] = {"pipeline_tag": "text-generation", "tags": ["raykto", objective.name]}
    front |= {"base_model": base.name} if base.commit else {}
    shown = ("learning_rate", "lr_schedule", "batch_size", "max_length", "truncation_mode", "seed")
    settings = vars(objective) | {name: getattr(request.config, name) for name in shown}
    figures = {name: f"{value:.4g}" for name, value in evaluation.items() if name != "step"}
    rows = "\n".join(f"| {name} | {value} |" for name, value in (settings | figures).items())
    return (
        f"---\n{yaml.safe_dump(front)}---\n\n"
        f"# {base.name.rsplit('/', 1)[-1]}, trained with {objective.name.upper()}\n\n"
        f"Trained with raykto {__version__} for {evaluation['step']:,} steps on {examples:,} examples.\n\n"
        f"| setting or figure | value |\n|---|---|\n{rows}\n"
    )
