"""Where a run came from: what is recorded with it, and its model card."""

import os
import platform
from importlib import metadata
from typing import Any

import yaml

from raykto import __version__
from raykto.orchestrator.inputs import Inputs
from raykto.orchestrator.job_config import Request
from raykto.orchestrator.logs import redacted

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
_USER_TEXT = ("sample_prompts", "template_args", "chat_template")


def versions() -> dict[str, str]:
    found = {"raykto": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return found


def tags(inputs: Inputs) -> dict[str, str]:
    import ray

    job = ray.get_runtime_context().get_job_id() if ray.is_initialized() else None
    submission = (
        yaml.safe_load(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("metadata", {}).get("job_submission_id")
    )
    known = {"ray.job_id": job, "ray.submission_id": submission, "model.digest": inputs.model.digest}
    known |= {"model.revision": (inputs.model.adapter or inputs.model.base).commit}
    return {name: value for name, value in known.items() if value} | {
        f"version.{name}": each for name, each in versions().items()
    }


def without_text(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _USER_TEXT}


def config_file(request: Request, inputs: Inputs, with_text: bool = True) -> str:
    revision = (inputs.model.adapter or inputs.model.base).commit
    options = redacted(request.as_dict() | {"model_revision": revision})
    body = yaml.safe_dump(options if with_text else without_text(options), sort_keys=False, allow_unicode=True)
    return f"# raykto {request.objective.name} --config config.yaml\n{body}"


def model_card(request: Request, inputs: Inputs, result: dict[str, Any]) -> str:
    objective, base = request.objective, inputs.model.base
    front: dict[str, Any] = {"pipeline_tag": "text-generation", "tags": ["raykto", objective.name]}
    front |= {"base_model": base.name} if base.commit else {}
    shown = ("learning_rate", "lr_schedule", "batch_size", "max_length", "truncation_mode", "seed")
    settings = vars(objective) | {name: getattr(request.config, name) for name in shown}
    figures = {name: f"{value:.4g}" for name, value in (result.get("evaluation") or {}).items() if name != "step"}
    rows = "\n".join(f"| {name} | {value} |" for name, value in (settings | figures).items())
    return (
        f"---\n{yaml.safe_dump(front)}---\n\n"
        f"# {base.name.rsplit('/', 1)[-1]}, trained with {objective.name.upper()}\n\n"
        f"Trained with raykto {__version__} for {result['steps']:,} steps on {result['rows']['kept']:,} examples.\n\n"
        f"| setting or figure | value |\n|---|---|\n{rows}\n"
    )
