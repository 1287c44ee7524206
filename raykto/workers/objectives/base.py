"""What an objective declares, and what it is given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

from raykto.workers.config import check_ranges
from raykto.workers.kinds import LossOn, Needs

if TYPE_CHECKING:
    from torch import Tensor

    from raykto.workers.records import Array


@dataclass(frozen=True)
class Scores:
    """A whole step, however it is spread over workers and micro-batches. Sequences are in the objective's order."""

    logps: Tensor  # [examples, sequences], summed over scored tokens
    reference: Tensor  # [examples, sequences]
    tokens: Tensor  # [examples, sequences], how many were scored
    desirable: Tensor  # [examples]

    @property
    def log_ratios(self) -> Tensor:
        return self.logps - self.reference


@dataclass(frozen=True)
class Objective(ABC):
    """Fields are the objective's own options."""

    name: ClassVar[str]
    needs: ClassVar[Needs]  # what the data must say about its answers
    answers: ClassVar[int] = 1  # per example
    kinds: ClassVar[tuple[int, ...]] = ()  # the Kinds to train on, where an example is one answer
    needs_reference: ClassVar[bool] = False
    default_learning_rate: ClassVar[float]
    best_by: ClassVar[str] = "eval/auc"  # comparable across betas; a loss is minimised, the rest maximised
    without_partners: ClassVar[str] = ""

    @property
    def needs_partners(self) -> bool:
        """Whether each example also has a mismatched sequence, scored without gradient."""
        return False

    @property
    def scored_turns(self) -> LossOn:
        return "auto"

    def check(self) -> None:
        check_ranges(self)

    def fitted(self, desirable: Array) -> Self:
        """This objective with its `auto` options settled for the training examples."""
        return self

    @abstractmethod
    def loss(self, scores: Scores) -> Tensor:
        """The step's loss. The gradient for one example must not depend on another's trained sequences."""

    def rewards(self, scores: Scores) -> tuple[Tensor, Tensor, Tensor] | None:
        """For every judged answer: its implicit reward, its log-prob, and whether it is desirable."""
        return None

    def metrics(self, scores: Scores) -> dict[str, Tensor]:
        return {}


def log_sigmoid(x: Tensor) -> Tensor:
    return -x.new_zeros(()).logaddexp(-x)


def accuracy(margins: Tensor) -> Tensor:
    """Ties count half: before training, every margin is 0."""
    return (margins.sign().mean() + 1) / 2


def token_mean_nll(logps: Tensor, tokens: Tensor) -> Tensor:
    return -logps.sum() / tokens.sum().clamp(min=1)


def paired_rewards(rewards: Tensor, scores: Scores) -> tuple[Tensor, Tensor, Tensor]:
    """For objectives whose first two sequences are the chosen and the rejected answer."""
    chosen = scores.desirable.new_tensor([True, False]).repeat(len(rewards))
    return rewards[:, :2].flatten(), scores.logps[:, :2].flatten(), chosen
