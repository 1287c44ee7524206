"""Triple Preference Optimization (Saeidi et al., 2024). Sequences: chosen, rejected, gold. No reference model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from raykto.workers.config import option
from raykto.workers.errors import UsageError
from raykto.workers.objectives.base import Objective, Scores, accuracy, log_sigmoid, paired_rewards, token_mean_nll

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class TPO(Objective):
    name = "tpo"
    needs = "triples"
    answers = 3
    default_learning_rate = 5e-7
    best_by = "eval/accuracy"

    beta: float = option(0.01, "Scale of the contrastive term.", above=0)
    loss_type: Literal["sigmoid", "hinge", "ipo", "tpo-l"] = option("sigmoid", "As in TRL.")
    label_smoothing: float = option(
        0.0, "For sigmoid and tpo-l: the share of pairs thought to be flipped.", least=0, below=0.5
    )
    tpo_alpha: float = option(1.0, "Weight of the token-mean NLL of the gold answer.", least=0)
    tpo_l_gamma: float = option(0.5, "Target margin of tpo-l.", least=0)

    def check(self) -> None:
        super().check()
        if self.label_smoothing and self.loss_type in ("hinge", "ipo"):
            raise UsageError("--label_smoothing has an effect only with --loss_type sigmoid or tpo-l, as in TRL.")

    def _rewards(self, scores: Scores) -> Tensor:
        return self.beta * (scores.logps / scores.tokens if self.loss_type in ("ipo", "tpo-l") else scores.logps)

    def loss(self, scores: Scores) -> Tensor:
        chosen, rejected, _ = self._rewards(scores).unbind(1)
        margin, flipped = chosen - rejected, self.label_smoothing
        if self.loss_type == "hinge":
            contrast = (1 - margin).relu()
        elif self.loss_type == "ipo":
            contrast = ((margin - 0.5) / self.beta).square()
        else:
            margin = margin - self.tpo_l_gamma if self.loss_type == "tpo-l" else margin
            contrast = -(1 - flipped) * log_sigmoid(margin) - flipped * log_sigmoid(-margin)
        return contrast.mean() + self.tpo_alpha * token_mean_nll(scores.logps[:, 2], scores.tokens[:, 2])

    def rewards(self, scores: Scores) -> tuple[Tensor, Tensor, Tensor]:
        return paired_rewards(self._rewards(scores), scores)

    def metrics(self, scores: Scores) -> dict[str, Tensor]:
        chosen, rejected, _ = self._rewards(scores).unbind(1)
        nll = token_mean_nll(scores.logps[:, 2], scores.tokens[:, 2])
        return {"accuracy": accuracy(chosen - rejected), "nll": nll}
