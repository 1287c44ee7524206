"""A run goes on with the settings that it began with, also where raykto's defaults have changed since."""

from contextlib import suppress
from typing import Any

from raykto.orchestrator.logs import log
from raykto.orchestrator.places import data_home
from raykto.orchestrator.planning.inputs import Inputs
from raykto.orchestrator.request import Request, Settings
from raykto.orchestrator.run.output import Claim, Output, differences
from raykto.workers.errors import UsageError
from raykto.workers.storage import Location

# Release 0.1.0 did not record which settings were left to their defaults. These are its defaults, where not null.
_FIRST_DEFAULTS: dict[str, Any] = {
    "eval_fraction": 0.0, "hub.split": "train", "hub.eval_split": "test", "encoding": "utf-8",
    "skip_broken_rows": False, "plain_text": "auto", "max_length": 4096, "truncation_mode": "keep_start",
    "batch_size": 16, "lr_schedule": "linear", "warmup_steps": 0, "weight_decay": 0.0, "max_grad_norm": 1.0,
    "epochs": 1.0, "seed": 42, "precision": "auto", "lora.targets": [], "lora.quantize": False, "lora.merge": False,
    "samples": 4, "sample_prompts": [], "sample_tokens": 64, "desirable_weight": "auto", "undesirable_weight": "auto",
    "sft_weight": 0.0, "label_smoothing": 0.0, "tpo_alpha": 1.0, "tpo_l_gamma": 0.5, "loss_on": "auto",
}  # fmt: skip
_FIRST_OBJECTIVE_DEFAULTS: dict[str, dict[str, Any]] = {
    "kto": {"learning_rate": 1e-6, "beta": 0.1, "loss_type": "kto"},
    "dpo": {"learning_rate": 1e-6, "beta": 0.1, "loss_type": "sigmoid"},
    "tpo": {"learning_rate": 5e-7, "beta": 0.01, "loss_type": "sigmoid"},
    "sft": {"learning_rate": 2e-5},
}


def _defaulted(stored: Claim, inputs: Inputs) -> list[str]:
    """The settings that the command which began a run did not give."""
    if "defaulted" in stored:
        return stored["defaulted"]
    settings = stored["settings"]
    defaults = _FIRST_DEFAULTS | _FIRST_OBJECTIVE_DEFAULTS[str(settings["objective"])]
    if settings["lora.rank"] or inputs.model.adapter:
        defaults["learning_rate"] = float(f"{10 * defaults['learning_rate']:.3g}")
    return [name for name, value in settings.items() if value == defaults.get(name)]


def _to_keep(stored: Claim, inputs: Inputs) -> Settings:
    """The stored settings that stand in for today's defaults."""
    was, now = stored["settings"], inputs.request.settings()
    left_open = set(_defaulted(stored, inputs)).intersection(inputs.request.defaulted())
    return {name: was[name] for name in sorted(left_open) if was[name] != now[name]}


def _is_same_run(stored: Claim, inputs: Inputs) -> bool:
    settings = inputs.request.settings() | _to_keep(stored, inputs)
    has_new_option = not inputs.request.given.isdisjoint(settings.keys() - stored["settings"].keys())
    return not (has_new_option or differences(stored, settings, inputs.contents))


def _earlier_folder(inputs: Inputs) -> Location:
    """A default output is named after the settings, so under other defaults the same command gave it another name."""
    if inputs.request.config.output or (inputs.output / "run.json").exists():
        return inputs.output
    runs = Location(str(data_home() / "runs"))
    for name in runs.list():
        with suppress(UsageError):  # not a run that this release can read
            stored = Output(runs / name).read_claim() if name.startswith(inputs.request.objective.name) else None
            if stored and _is_same_run(stored, inputs):
                return runs / name
    return inputs.output


def find_inputs(request: Request) -> Inputs:
    """The inputs of the run that this command began earlier, or else of a new one."""
    inputs = Inputs.find(request)
    folder = _earlier_folder(inputs)
    stored = Output(folder).read_claim()
    # With another model or objective, settled defaults differ for that reason, and the output will be refused.
    is_comparable = stored and stored["settings"]["objective"] == request.objective.name
    kept = _to_keep(stored, inputs) if stored and is_comparable and stored["contents"] == inputs.contents else {}
    if not kept and str(folder) == str(inputs.output):
        return inputs
    for name, value in kept.items():
        log.info("This run keeps %s %s, its default when the run began.", name, value)
    return Inputs.find(request.changed(**kept, output=request.config.output or str(folder)))
