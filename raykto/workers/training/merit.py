"""Which of two evaluations is the better."""

from raykto.workers.objectives.base import Objective
from raykto.workers.training.metrics import Metrics


def merit(objective: Objective, evaluation: Metrics) -> float:
    """Higher is better. Held-out data with one label has no AUC, and is judged by its loss."""
    name = objective.best_by if objective.best_by in evaluation else "eval/loss"
    return -evaluation[name] if name == "eval/loss" else evaluation[name]


def best_evaluation(objective: Objective, evaluations: list[Metrics]) -> Metrics | None:
    trained = [evaluation for evaluation in evaluations if evaluation["step"] > 0]
    return max(trained, key=lambda evaluation: merit(objective, evaluation), default=None)
