"""Says in plain words when a run looks unhealthy, and which setting to change."""

from statistics import fmean, median

from raykto.orchestrator.data.summary import RowCounts
from raykto.workers.kinds import Kind
from raykto.workers.objectives.base import Objective
from raykto.workers.training.merit import judged_by, merit

WINDOW = 8  # steps; single steps are too noisy to judge


def data_warnings(objective: Objective, summary: RowCounts) -> dict[str, str]:
    labels = [summary["by_label"].get(label, {}) for label in ("desirable", "undesirable")]
    if not all(labels) or (objective.kinds and Kind.UNDESIRABLE not in objective.kinds):
        return {}
    hit = [fates["cut"] + fates["dropped"] for fates in labels]
    up, down = (count / sum(fates.values()) for count, fates in zip(hit, labels, strict=True))
    if max(hit) < 5 or abs(up - down) < (0.05 if max(up, down) >= 3 * min(up, down) else 0.15):
        return {}
    return {
        "truncation": f"Truncation hits {up:.0%} of desirable answers and {down:.0%} of undesirable ones, so the model "
        "may learn about length instead of quality. Raise --max_length, or give --truncation_mode keep_completion."
    }


def training_warnings(objective: Objective, steps: list[dict[str, float]], done: int) -> dict[str, str]:
    """As things stood after `done` steps."""
    if done < WINDOW:
        return {}
    recent = steps[done - WINDOW : done]

    def lately(name: str) -> float:
        return fmean([step[name] for step in recent if name in step] or [0.0])

    warnings = {}
    first, last = (median(step["grad_norm"] for step in part) for part in (steps[:3], recent))
    beta = getattr(objective, "beta", None)
    if last < 0.01 * first:
        warnings["saturated"] = (
            f"The loss has saturated: gradients are {last / first:.1%} of what they were, so further steps teach "
            f"little. Lower --learning_rate{' or --beta' if beta else ''}, or train fewer --epochs."
        )
    up, down = lately("rewards/desirable"), lately("rewards/undesirable")
    if objective.needs_reference and up < -1 and down < -1:
        warnings["falling"] = (
            f"Rewards of both labels are falling (desirable {up:.1f}, undesirable {down:.1f}): good answers are "
            "getting less likely too. Lower --learning_rate, or add --sft_weight 0.1."
        )
    if beta and beta * lately("kl") > 1:
        warnings["kl"] = (
            f"KL is running away ({lately('kl'):.0f} nats): the policy favours answers whatever the prompt. "
            "Raise --beta, or lower --learning_rate."
        )
    return warnings


def evaluation_warnings(objective: Objective, before: dict[str, float], best: dict[str, float]) -> dict[str, str]:
    if merit(objective, best) > merit(objective, before):
        return {}
    name = judged_by(objective, best)
    return {
        "no_gain": f"The model did not get better on held-out data: {name} was {before[name]:.3f} before training and "
        f"{best[name]:.3f} at best. Check the labels, or try other values with --sweep.learning_rate."
    }
