"""DPO (Rafailov et al., 2023) and its variants. Sequences: chosen, rejected."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from raykto.workers.config import option
from raykto.workers.errors import UsageError
from raykto.workers.objectives.base import Objective, Scores, accuracy, log_sigmoid, paired_rewards, token_mean_nll

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class DPO(Objective):
    name = "dpo"
    needs = "pairs"
    answers = 2
    needs_reference = True
    default_learning_rate = 1e-6
    best_by = "eval/accuracy"

    beta: float = option(0.1, "Higher keeps the policy closer to the reference.", above=0)
    loss_type: Literal["sigmoid", "hinge", "ipo", "robust", "apo_zero", "apo_down", "sigmoid_norm"] = option(
        "sigmoid", "As in TRL."
    )
    label_smoothing: float = option(
        0.0, "For the robust loss: the share of pairs thought to be flipped.", least=0, below=0.5
    )
    sft_weight: float = option(0.0, "Weight of the token-mean NLL of chosen answers.", least=0)

    def check(self) -> None:
        super().check()
        if self.label_smoothing and self.loss_type != "robust":
            raise UsageError("--label_smoothing has an effect only with --loss_type robust, as in TRL.")

    def _pair_losses(self, scores: Scores) -> Tensor:
        ratios = scores.log_ratios / scores.tokens if self.loss_type in ("ipo", "sigmoid_norm") else scores.log_ratios
        chosen, rejected = (self.beta * ratios).unbind(1)
        margin, flipped = chosen - rejected, self.label_smoothing
        match self.loss_type:
            case "sigmoid" | "sigmoid_norm":
                return -log_sigmoid(margin)
            case "hinge":
                return (1 - margin).relu()
            case "ipo":
                return ((margin - 0.5) / self.beta).square()
            case "robust":
                return (flipped * log_sigmoid(-margin) - (1 - flipped) * log_sigmoid(margin)) / (1 - 2 * flipped)
            case "apo_zero":
                return (-chosen).sigmoid() + rejected.sigmoid()
            case "apo_down":
                return chosen.sigmoid() + (-margin).sigmoid()

    def loss(self, scores: Scores) -> Tensor:
        nll = token_mean_nll(scores.logps[:, 0], scores.tokens[:, 0])
        return self._pair_losses(scores).mean() + self.sft_weight * nll

    def rewards(self, scores: Scores) -> tuple[Tensor, Tensor, Tensor]:
        return paired_rewards(self.beta * scores.log_ratios, scores)

    def metrics(self, scores: Scores) -> dict[str, Tensor]:
        return {"accuracy": accuracy(scores.log_ratios[:, 0] - scores.log_ratios[:, 1])}
