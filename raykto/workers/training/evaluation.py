"""Scores held-out examples, each once, and treats them as one step."""

import numpy as np
import torch

from raykto.workers.objectives.base import Scores
from raykto.workers.plan import Plan
from raykto.workers.training.job import Job
from raykto.workers.training.metrics import Metrics, auc, summarize
from raykto.workers.training.policy import Policy
from raykto.workers.training.step import Step, as_scores

EXAMPLES_PER_WORKER = 128  # between two collectives


def _scores(policy: Policy, job: Job, plan: Plan, step: int) -> Scores:
    examples, size = np.arange(len(plan)), EXAMPLES_PER_WORKER * policy.workers
    if step == 0 and job.starts_as_reference:  # the first training step checks that this holds
        return as_scores(plan, examples, torch.tensor(plan.reference))
    parts = [Step(policy, job, plan, examples[start : start + size]).evaluate() for start in range(0, len(plan), size)]
    return as_scores(plan, examples, torch.cat(parts))


def evaluate(policy: Policy, job: Job, plan: Plan, step: int) -> tuple[Metrics, list[float]]:
    """The figures, and the reward of every judged answer."""
    scores = _scores(policy, job, plan, step)
    metrics, rewards = summarize(job.objective, scores), []
    if judged := job.objective.rewards(scores):
        rewards = judged[0].tolist()
        if (area := auc(judged[0].numpy(), judged[2].numpy())) is not None:
            metrics["auc"] = area
    return {"step": step} | {f"eval/{name}": value for name, value in metrics.items()}, rewards
