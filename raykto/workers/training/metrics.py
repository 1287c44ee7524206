"""Figures of a step or an evaluation. One that has no rows is left out."""

import numpy as np

from raykto.workers.objectives.base import Objective, Scores
from raykto.workers.records import Array

Metrics = dict[str, float]


def summarize(objective: Objective, scores: Scores) -> Metrics:
    metrics = {"loss": objective.loss(scores), **objective.metrics(scores)}
    if judged := objective.rewards(scores):
        rewards, logps, desirable = judged
        for label, rows in (("desirable", desirable), ("undesirable", ~desirable)):
            if rows.any():
                metrics |= {f"rewards/{label}": rewards[rows].mean(), f"logps/{label}": logps[rows].mean()}
        if desirable.any() and not desirable.all():
            metrics["rewards/margin"] = metrics["rewards/desirable"] - metrics["rewards/undesirable"]
    return {name: float(value) for name, value in metrics.items()}


def auc(rewards: Array, desirable: Array) -> float | None:
    """The chance that a desirable answer has a higher reward than an undesirable one; ties count half."""
    up, down = rewards[desirable], np.sort(rewards[~desirable])
    if not len(up) or not len(down):
        return None
    return float((down.searchsorted(up, "left") + down.searchsorted(up, "right")).sum() / (2 * len(up) * len(down)))
