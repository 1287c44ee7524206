"""Which of two evaluations is the better."""

from raykto.workers.objectives.base import Objective
from raykto.workers.training.metrics import Metrics


def judged_by(objective: Objective, evaluation: Metrics) -> str:
    """Held-out data with one label has no AUC."""
    return objective.best_by if objective.best_by in evaluation else "eval/loss"


def merit(objective: Objective, evaluation: Metrics) -> float:
    """Higher is better."""
    name = judged_by(objective, evaluation)
    return -evaluation[name] if name == "eval/loss" else evaluation[name]


def best_evaluation(objective: Objective, evaluations: list[Metrics]) -> Metrics | None:
    """Of one run, within which losses are comparable and can break ties."""
    trained = [evaluation for evaluation in evaluations if evaluation["step"] > 0]
    return max(trained, key=lambda each: (merit(objective, each), -each["eval/loss"]), default=None)
