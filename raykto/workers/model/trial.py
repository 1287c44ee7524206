"""A few short sequences through a model, forward and backward, and how far two such trials lie apart."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from raykto.workers.model.logprobs import LogProbs
from raykto.workers.model.passes import Item
from raykto.workers.records import Array, Sequence

LENGTH = 14  # of every sequence, so that the model's own forward takes them as one batch without padding
TRAINED = 3


def trial_items(policy: LogProbs) -> list[Item]:
    """Of the common tokens near a vocabulary's start. Two trees, in which an answer is another sequence's context."""
    vocabulary = policy.model.get_input_embeddings().weight.shape[0]
    rows = np.random.RandomState(0).randint(min(300, vocabulary // 4), min(2000, vocabulary // 2), (5, LENGTH))
    rows[1, :10], rows[3, :6], rows[4, :5] = rows[0, :10], rows[0, :6], rows[2, :5]
    prompts = 6, 10, 5, 6, 5
    return list(enumerate(Sequence(row[:prompt], row[prompt:]) for row, prompt in zip(rows, prompts, strict=True)))


def _sketch(gradient: Tensor) -> Tensor:
    """This worker's rows, summed with fixed random weights: small, and changed by a change to any of them."""
    rows = gradient.to_local() if hasattr(gradient, "to_local") else gradient
    if rows.ndim < 2:
        return rows.float().flatten()
    weights = torch.randn(len(rows), generator=torch.Generator().manual_seed(0))
    return weights.to(rows.device) @ rows.flatten(1).float()


@dataclass(frozen=True)
class Trial:
    logps: Array  # per token
    gradients: dict[str, Tensor]  # sketches; none where nothing is trained

    @classmethod
    def run(cls, policy: LogProbs) -> "Trial":
        items = trial_items(policy)
        trains = any(parameter.requires_grad for parameter in policy.parameters())
        trained = TRAINED if trains else 0
        # A small budget makes packed passes hand their keys on.
        budget = LENGTH + 2 if policy.path.packed else LENGTH * len(items)
        try:
            with torch.set_grad_enabled(trains):
                logps, router_losses = policy(policy.passes(items[:trained], items[trained:], budget), len(items))
            if trains:
                (logps + router_losses).sum().backward()
            named = policy.model.named_parameters()
            gradients = {name: _sketch(each.grad) for name, each in named if each.grad is not None}
        finally:
            policy.zero_grad()
        return cls(logps.detach().cpu().numpy() / [len(each.completion) for _, each in items], gradients)

    def score_error(self, expected: "Trial") -> float:
        """In nats a token."""
        return float(np.abs(self.logps - expected.logps).max())

    def gradient_error(self, expected: "Trial") -> float:
        """The largest relative error of any kind of parameter, such as all key projections together."""
        either = self.gradients | expected.gradients
        if not either:
            return 0.0
        kinds = defaultdict(list)
        for name, like in either.items():
            # An expert that no token visits has no gradient.
            found, wanted = (trial.gradients.get(name, torch.zeros_like(like)) for trial in (self, expected))
            both = torch.stack([found - wanted, wanted])
            kinds[re.sub(r"\d+", "", name)].append(both.double().square().sum(1))
        squares = torch.stack([torch.stack(members).sum(0) for members in kinds.values()])
        errors, sizes = squares.sqrt().unbind(1)
        # Some true gradients are zero, such as that of a key's bias, and leave only rounding to compare.
        return float((errors / (sizes + 0.01 * sizes.max()).clamp(min=1e-30)).max())
