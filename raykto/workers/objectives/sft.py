"""Supervised fine-tuning. One sequence: a desirable or unlabelled answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from raykto.workers.config import option
from raykto.workers.kinds import Kind, LossOn
from raykto.workers.objectives.base import Objective, Scores, token_mean_nll

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class SFT(Objective):
    name = "sft"
    needs = "text"
    kinds = (Kind.DESIRABLE, Kind.UNLABELLED)
    default_learning_rate = 2e-5
    best_by = "eval/loss"

    loss_on: LossOn = option(
        "auto", "auto is every assistant turn of an unlabelled conversation, and otherwise the completion."
    )

    @property
    def scored_turns(self) -> LossOn:
        return self.loss_on

    def loss(self, scores: Scores) -> Tensor:
        return token_mean_nll(scores.logps, scores.tokens)
