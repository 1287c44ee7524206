"""`result.json`. A key that does not apply to a run is left out."""

from typing import Any, Literal, NotRequired, TypedDict

from raykto.orchestrator.data.summary import RowCounts
from raykto.workers.reference.scorer import Engine
from raykto.workers.training.events import Sample
from raykto.workers.training.metrics import Metrics

Status = Literal["succeeded", "failed", "stopped"]
Best = dict[str, Any]  # an evaluation's metrics, whose names are the objective's, and the folder `model`


class Stage(TypedDict):
    seconds: float
    cached: NotRequired[bool]
    shards: NotRequired[int]
    tokenized_shards: NotRequired[int]
    engine: NotRequired[Engine]
    scored: NotRequired[int]
    busy_seconds: NotRequired[float]


class Hardware(TypedDict):
    """How the latest attempt trained."""

    workers: int
    precision: str
    budget: int
    checkpointing: bool
    sharded: bool
    path: str


class Result(TypedDict, total=False):
    status: Status
    error: str
    steps: int
    mlflow_run_id: str | None
    output: str
    rows: RowCounts
    warnings: dict[str, str]
    stages: dict[str, Stage]
    training: Hardware
    model: str
    loss: float
    samples: list[Sample]
    evaluation: Metrics
    best: Best
    stopped_early: bool
    sweep: dict[str, list[float]]
    best_trial: str
    trials: dict[str, Best]
    diverged_trials: list[str]
    delivered_to: str | None
    registered_as: str
    pushed_to: str


def best_model(result: Result) -> str:
    """The folder of the best evaluation's weights, or of the last where nothing was held out."""
    return str(result["best"]["model"]) if "best" in result else result["model"]
