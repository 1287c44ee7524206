"""KTO, DPO, TPO and SFT for causal language models, on Ray."""

from typing import Any

from raykto.workers.errors import RunError, UsageError

__all__ = ["RunError", "UsageError", "__version__", "train"]
__version__ = "0.1.0"


def train(objective: str = "kto", /, **options: Any) -> dict[str, Any]:
    """Run a job, and return its `result.json`. Options are those of the YAML file, such as `lora={"rank": 16}`.

    Raises UsageError for a mistake in the options or the data, and RunError where the job fails or is stopped.
    """
    from raykto.orchestrator.cli.api import train_in_subprocess

    return train_in_subprocess(objective, options)
