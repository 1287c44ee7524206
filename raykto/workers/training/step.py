"""Gradients of one step's loss, whatever the workers and micro-batches."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from raykto.workers.model.devices import to_device
from raykto.workers.model.logprobs import SCORING_BUDGET
from raykto.workers.model.passes import FILLER, Item, Pass
from raykto.workers.objectives.base import Scores
from raykto.workers.plan import Plan, load_sequences
from raykto.workers.records import Array
from raykto.workers.training.division import Division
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
        self._size = self._slots.size + 1
        self._filler = [(self._slots.size, FILLER)]
        self._packed = policy.logprobs.path.packed
        self._scoring_budget = min(4 * job.fit.budget, SCORING_BUDGET[policy.device.type])
        self._sequences = [load_sequences(job.store, slots[: plan.trained]) for slots in self._slots]
        mismatched_tokens = self._slots["length"][:, plan.trained :].sum(axis=1).tolist()
        division = Division(self._sequences, mismatched_tokens, self._packed)
        self._micro_batches = division.micro_batches(policy.rank, policy.workers, job.fit.budget)

    def _trained(self, members: list[int]) -> list[Item]:
        width = self._slots.shape[1]
        return [item for member in members for item in enumerate(self._sequences[member], member * width)]

    def _mismatched(self, members: list[int]) -> list[Item]:
        width, first = self._slots.shape[1], self._plan.trained
        loaded = ((member, load_sequences(self._job.store, self._slots[member, first:])) for member in members)
        return [item for member, sequences in loaded for item in enumerate(sequences, member * width + first)]

    def _passes(self, trained: list[Item], scored: list[Item], may_differ: bool = True) -> list[Pass]:
        """Under FSDP every pass is a collective, so fillers make all workers run as many of each kind."""
        logprobs = self._policy.logprobs
        budget = self._job.fit.budget if trained and not self._packed else self._scoring_budget
        passes = logprobs.passes(trained, scored, budget)
        if not (self._policy.sharded and may_differ):
            return passes
        with_gradient = [work for work in passes if work.with_gradient]
        without = passes[len(with_gradient) :]
        most_with, most_without = self._policy.largest(len(with_gradient), len(without))
        while len(with_gradient) < most_with:
            with_gradient += logprobs.passes(self._filler, [], budget)
        while len(without) < most_without:
            without += logprobs.passes([], self._filler, budget)
        return with_gradient + without

    @torch.no_grad()
    def _score(self, items: list[Item]) -> Tensor:
        logps = torch.zeros(self._size, dtype=torch.float64, device=self._policy.device)
        for work in self._passes([], items):
            logps += self._policy.logprobs([work], self._size)[0]
        return logps

    def _shaped(self, logps: Tensor) -> Tensor:
        return logps[:-1].view(self._slots.shape)

    def evaluate(self) -> Tensor:
        members = [example for batch in self._micro_batches for example in batch]
        logps = self._score(self._trained(members) + self._mismatched(members))
        return self._shaped(self._policy.total(logps)).cpu()

    def backward(self) -> tuple[Tensor, float]:
        """Accumulate gradients. Return the log-probs of the step's sequences, and the router's part of the loss."""
        policy, width = self._policy, self._slots.shape[1]
        # Every backward pass needs all mismatched scores. The first micro-batch gets its own from the prompts that
        # it computes anyway, so it is the one with the most prompt tokens; the others' are scored beforehand.
        batches = sorted(self._micro_batches, key=lambda batch: -self._slots["prompt_length"][batch, 0].sum())
        [count] = policy.largest(len(batches)) if policy.sharded else [max(1, len(batches))]
        batches += [[]] * (count - len(batches))
        with_first = batches[0] if self._packed else []
        beforehand = [example for batch in batches[int(self._packed) :] for example in batch]
        known = self._score(self._mismatched(beforehand))
        scores = as_scores(self._plan, self._examples, self._shaped(known))
        router_share = policy.logprobs.router_weight / (len(self._slots) * self._plan.trained)
        results = known.new_zeros(2, self._size)
        is_trained = to_device(np.arange(self._size) % width < self._plan.trained, policy.device, torch.bool)
        for number, members in enumerate(batches):
            has_kl_pass = number == 0 and width > self._plan.trained
            mismatched = self._mismatched(with_first) if has_kl_pass else []
            # A forest with gradients alone is one pass on every worker, so they need not wait to compare counts.
            passes = self._passes(self._trained(members) or self._filler, mismatched, has_kl_pass or not self._packed)
            with policy.accumulating(more_to_come=number < count - 1):
                output = policy.module(passes, self._size)
                if has_kl_pass:
                    known = policy.total(known + output[0].detach().masked_fill(is_trained, 0))
                output = output.masked_fill(~is_trained, 0)
                loss = self._job.objective.loss(replace(scores, logps=self._shaped(known + output[0])))
                # DDP and FSDP average over workers, and the loss is already a mean over the whole step.
                ((loss + router_share * output[1, :-1].sum()) * policy.workers).backward()
            results += output.detach()
        results = policy.total(results)
        return self._shaped(known + results[0]).cpu(), router_share * results[1, :-1].sum().item()
