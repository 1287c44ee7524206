"""The training loop: a generator of step results."""

import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from raykto.workers.errors import NonFinite, ReferenceMismatch
from raykto.workers.objectives.base import Scores
from raykto.workers.reference.scorer import disagreement
from raykto.workers.training.batches import Batches, learning_rate_factor
from raykto.workers.training.job import Job
from raykto.workers.training.metrics import Metrics, summarize
from raykto.workers.training.policy import Policy
from raykto.workers.training.step import Step, as_scores


def train(policy: Policy, optimizer: torch.optim.Optimizer, job: Job, done: int = 0) -> Iterator[Metrics]:
    """Take the steps after the first `done`. Each result is yielded once its update is made."""
    config, plan, batches = job.config, job.train, Batches(len(job.train), job.config)
    for step in range(done + 1, batches.steps + 1):
        started, examples = time.perf_counter(), batches[step]
        logps, router_loss = Step(policy, job, plan, examples).backward()
        scores = as_scores(plan, examples, logps)
        metrics = summarize(job.objective, scores) | {"grad_norm": _clip(optimizer, config.max_grad_norm)}
        if router_loss:
            metrics |= {"loss": metrics["loss"] + router_loss, "router_loss": router_loss}
        if not all(map(math.isfinite, (metrics["loss"], metrics["grad_norm"]))):
            raise NonFinite(step, plan.slots["answer_row"][examples[_suspects(scores)], 0].tolist())
        if step == 1 and job.starts_as_reference:
            _check_reference(scores, job)
        rate = (config.learning_rate or 0.0) * learning_rate_factor(config, step, batches.steps)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        if job.gpu:
            torch.cuda.synchronize()  # or the update would be timed as part of the next step
        trained = plan.slots[examples, : plan.trained]
        tokens, seconds = int((trained["prompt_length"] + trained["length"]).sum()), time.perf_counter() - started
        progress = {"learning_rate": rate, "epoch": step / batches.per_epoch, "seconds": seconds}
        progress["tokens_per_second"] = tokens / seconds
        yield {"step": step} | metrics | progress


def make_optimizer(policy: Policy, job: Job) -> torch.optim.Optimizer:
    parameters = [parameter for _, parameter in policy.trainable()]
    groups = [
        {"params": [each for each in parameters if each.ndim > 1], "weight_decay": job.config.weight_decay},
        {"params": [each for each in parameters if each.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], fused=True)


def _clip(optimizer: torch.optim.Optimizer, limit: float) -> float:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    norm: Any = torch.nn.utils.get_total_norm([each.grad for each in parameters if each.grad is not None])
    total = float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
    if limit and total + 1e-6 > limit:
        torch.nn.utils.clip_grads_with_norm_(parameters, limit, norm)
    return total


def _suspects(scores: Scores) -> Any:
    """The examples with a score that is not finite, or else all of them."""
    bad = ~scores.log_ratios.isfinite().all(dim=1).numpy()
    return bad if bad.any() else np.ones_like(bad)


def _check_reference(scores: Scores, job: Job) -> None:
    """Before its first update the policy is the reference. Stale caches, engine drift and packing bugs show here."""
    arrays = (each.numpy().ravel() for each in (scores.logps, scores.reference, scores.tokens))
    if gap := disagreement(*arrays, job.precision):  # type: ignore[call-arg,arg-type]
        raise ReferenceMismatch(f"Before the first update, the policy differs from its reference scores {gap}.")
