"""KTO (Ethayarajh et al., 2024). Sequences: the answer, then the partner's answer behind the same prompt."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self

from raykto.workers.config import option
from raykto.workers.kinds import Kind
from raykto.workers.objectives.base import Objective, Scores, accuracy, token_mean_nll

if TYPE_CHECKING:
    from torch import Tensor

    from raykto.workers.records import Array


@dataclass(frozen=True)
class KTO(Objective):
    name = "kto"
    needs = "labels"
    kinds = (Kind.DESIRABLE, Kind.UNDESIRABLE)
    needs_reference = True
    default_learning_rate = 1e-6
    without_partners = (
        "The data has one distinct prompt, and KTO estimates its KL term from answers to other prompts. "
        "Use --loss_type apo_zero_unpaired, which has no such term."
    )

    beta: float = option(0.1, "Higher keeps the policy closer to the reference.", above=0)
    loss_type: Literal["kto", "apo_zero_unpaired"] = option("kto", "apo_zero_unpaired has no KL term.")
    desirable_weight: float | Literal["auto"] = option(
        "auto", "Both auto balances the labels; one alone is 1.", least=0
    )
    undesirable_weight: float | Literal["auto"] = option(
        "auto", "Both auto balances the labels; one alone is 1.", least=0
    )
    sft_weight: float = option(0.0, "Weight of the token-mean NLL of desirable answers.", least=0)

    @property
    def needs_partners(self) -> bool:
        return self.loss_type == "kto"

    def fitted(self, desirable: Array) -> Self:
        """Both `auto`: each label gets half of a total weight that averages 1. Beside a given weight, `auto` is 1 as
        in TRL; balancing against it would only scale the loss, which AdamW undoes."""
        counts = int(desirable.sum()), int((~desirable).sum())
        weights = self.desirable_weight, self.undesirable_weight
        if weights == ("auto", "auto") and all(counts):
            weights = sum(counts) / 2 / counts[0], sum(counts) / 2 / counts[1]
        up, down = (1.0 if weight == "auto" else weight for weight in weights)
        return replace(self, desirable_weight=up, undesirable_weight=down)

    def _kl(self, scores: Scores) -> Tensor:
        mismatched = scores.log_ratios[:, 1:].detach()
        return mismatched.sum() / len(mismatched)

    def loss(self, scores: Scores) -> Tensor:
        r, z0 = scores.log_ratios[:, 0], self._kl(scores).clamp(min=0)
        if_desirable = float(self.desirable_weight) * (1 - (self.beta * (r - z0)).sigmoid())
        if_undesirable = float(self.undesirable_weight) * (1 - (self.beta * (z0 - r)).sigmoid())
        nll = token_mean_nll(scores.logps[:, 0] * scores.desirable, scores.tokens[:, 0] * scores.desirable)
        return if_desirable.where(scores.desirable, if_undesirable).mean() + self.sft_weight * nll

    def rewards(self, scores: Scores) -> tuple[Tensor, Tensor, Tensor]:
        return self.beta * scores.log_ratios[:, 0], scores.logps[:, 0], scores.desirable

    def metrics(self, scores: Scores) -> dict[str, Tensor]:
        kl = self._kl(scores)
        above = scores.log_ratios[:, 0] - kl.clamp(min=0)
        return {"kl": kl.clamp(min=0), "kl_raw": kl, "accuracy": accuracy(above.where(scores.desirable, -above))}
