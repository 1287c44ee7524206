"""Gradients of one step's loss, whatever the workers and micro-batches."""

import numpy as np
import torch
from torch import Tensor

from raykto.workers.model.logprobs import SCORING_BUDGET
from raykto.workers.model.packing import FILLER, Item, Pass, pack, to_device
from raykto.workers.objectives.base import Scores
from raykto.workers.plan import Plan, load_sequences
from raykto.workers.records import Array
from raykto.workers.training.batches import divide
from raykto.workers.training.job import Job
from raykto.workers.training.policy import Policy


def as_scores(plan: Plan, examples: Array, logps: Tensor) -> Scores:
    return Scores(
        logps,
        to_device(plan.reference[examples], logps.device, torch.float64),
        to_device(plan.slots["scored"][examples], logps.device),
        to_device(plan.desirable[examples], logps.device, torch.bool),
    )


class Step:
    """Each sequence has a slot in one vector of log-probs that all workers sum, so collectives never change shape.

    A last, spare slot takes the fillers that keep an idle worker in step with the others.
    """

    def __init__(self, policy: Policy, job: Job, plan: Plan, examples: Array) -> None:
        self._policy, self._job, self._plan, self._examples = policy, job, plan, examples
        self._slots = plan.slots[examples]
        self._size, self._filler = self._slots.size + 1, [(self._slots.size, FILLER)]
        self._packed = policy.logprobs.path.packed
        self._mine = divide(self._slots, plan.trained, policy.workers, job.fit.budget, self._packed)[policy.rank]

    def _items(self, members: list[int], columns: slice) -> list[Item]:
        numbers = np.arange(self._slots.size).reshape(self._slots.shape)[members, columns].ravel()
        return list(zip(numbers.tolist(), load_sequences(self._job.store, self._slots.ravel()[numbers]), strict=True))

    def _evened(self, passes: list[Pass], least: int = 0) -> list[Pass]:
        """Under FSDP every pass is a collective, so all workers make as many."""
        [count] = self._policy.largest(len(passes)) if self._policy.sharded else [0]
        return passes + [
            self._policy.logprobs.passes(self._filler, 1)[0] for _ in range(max(count, least) - len(passes))
        ]

    @torch.no_grad()
    def _without_gradient(self, items: list[Item]) -> Tensor:
        logprobs, logps = (
            self._policy.logprobs,
            torch.zeros(self._size, dtype=torch.float64, device=self._policy.device),
        )
        budget = min(4 * self._job.fit.budget, SCORING_BUDGET[self._policy.device.type])
        for work in self._evened(logprobs.passes(items, budget)):
            logps += logprobs([work], self._size)[0]
        return logps

    def _shaped(self, logps: Tensor) -> Tensor:
        return logps[:-1].view(self._slots.shape)

    def evaluate(self) -> Tensor:
        members = [example for batch in self._mine for example in batch]
        return self._shaped(self._policy.total(self._without_gradient(self._items(members, slice(None))))).cpu()

    def _trained_passes(self, members: list[int]) -> list[Pass]:
        items = self._items(members, slice(self._plan.trained))
        if self._packed:
            return [pack(items or self._filler, self._policy.device)]
        return self._evened(self._policy.logprobs.passes(items, self._job.fit.budget), least=1)

    def backward(self) -> tuple[Tensor, float]:
        """Accumulate gradients. Return the log-probs of the step's sequences, and the router's part of the loss."""
        policy, mismatched = self._policy, slice(self._plan.trained, None)
        partnered = self._slots.shape[1] > self._plan.trained
        # Every backward pass needs all mismatched scores. The first micro-batch gets its own from the prompts that
        # it computes anyway, so it is the one with the most prompt tokens; the others' are scored beforehand.
        batches = sorted(self._mine, key=lambda batch: -self._slots["prompt_length"][batch, 0].sum())
        [count] = policy.largest(len(batches)) if policy.sharded else [max(1, len(batches))]
        batches += [[]] * (count - len(batches))
        beforehand = [example for batch in batches[int(self._packed) :] for example in batch]
        known = self._without_gradient(self._items(beforehand, mismatched))
        scores = as_scores(self._plan, self._examples, self._shaped(known))
        router_share = policy.logprobs.router_weight / (len(self._slots) * self._plan.trained)
        results = known.new_zeros(2, self._size)
        trained = to_device(
            np.arange(self._size) % self._slots.shape[1] < self._plan.trained, policy.device, torch.bool
        )
        for number, members in enumerate(batches):
            passes, riding = self._trained_passes(members), None
            if number == 0 and partnered and self._packed:
                riding = pack(self._items(members, mismatched) or self._filler, policy.device, parent=passes[0])
            with policy.accumulating(more_to_come=number < count - 1):
                output = policy.module(passes, self._size, riding)
                if number == 0 and partnered:
                    known = policy.total(known + output[0].detach().masked_fill(trained, 0))
                output = output.masked_fill(~trained, 0)
                logps = self._shaped(known + output[0])
                loss = self._job.objective.loss(Scores(logps, scores.reference, scores.tokens, scores.desirable))
                # DDP and FSDP average over workers, and the loss is already a mean over the whole step.
                ((loss + router_share * output[1, :-1].sum()) * policy.workers).backward()
            results += output.detach()
        results = policy.total(results)
        return self._shaped(known + results[0]).cpu(), router_share * results[1, :-1].sum().item()
