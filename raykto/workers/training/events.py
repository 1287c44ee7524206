"""What training tells whoever records it."""

from dataclasses import dataclass
from typing import TypedDict

from raykto.workers.model.sizing.memory import Fit
from raykto.workers.training.metrics import Metrics


class Sample(TypedDict):
    prompt: str
    before: str
    after: str


@dataclass(frozen=True)
class Launched:
    """Workers have been asked for."""


@dataclass(frozen=True)
class Started:
    """Workers are ready, with the history in their checkpoint, if any."""

    steps: list[Metrics]
    evaluations: list[Metrics]
    has_new_batches: bool
    path: str
    passed_over: list[str]  # why faster paths were not taken
    fit: Fit
    seconds: float  # to resume


@dataclass(frozen=True)
class Stepped:
    metrics: Metrics


@dataclass(frozen=True)
class Evaluated:
    metrics: Metrics


@dataclass(frozen=True)
class Checkpointed:
    step: int
    seconds: float


@dataclass(frozen=True)
class Restarting:
    reason: str


@dataclass(frozen=True)
class Finished:
    """The model is saved."""

    samples: list[Sample]
    rewards: list[float]  # of the last evaluation
    best_model_step: int | None  # where that is not the last


@dataclass(frozen=True)
class Ended:
    """The last event: the workers have finished, stopped or failed."""

    error: BaseException | None = None


Event = Launched | Started | Stepped | Evaluated | Checkpointed | Restarting | Finished | Ended
