"""The load-balancing loss of a mixture of experts, per sequence, so that batching cannot change it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from raykto.workers.model.devices import to_device
from raykto.workers.model.passes import Pass


def router_weight(config: Any, wanted: float | None) -> float:
    text = config.get_text_config()
    if not hasattr(text, "output_router_logits"):
        return 0.0
    return float(getattr(text, "router_aux_loss_coef", 0.0) if wanted is None else wanted)


def balance_losses(router_logits: tuple[Tensor, ...], work: Pass, config: Any) -> tuple[Tensor, Tensor]:
    """The slot of each sequence, and transformers' loss for its input tokens alone."""
    experts = router_logits[0].shape[-1]
    probabilities = torch.stack([logits.reshape(-1, experts).float().softmax(-1) for logits in router_logits])
    chosen = probabilities.topk(config.get_text_config().num_experts_per_tok).indices
    visits = torch.zeros_like(probabilities).scatter_(-1, chosen, 1.0)
    members = [member for member in work.members if member.with_gradient]
    spans = [member.rows for member in members]
    lengths = np.array([len(span) for span in spans])
    tokens, owners = (to_device(a, work.device) for a in (np.concatenate(spans), np.arange(len(spans)).repeat(lengths)))
    mean_probability, mean_visits = (
        each.new_zeros(len(spans), experts).index_add(0, owners, each.mean(0)[tokens])
        / to_device(lengths, work.device)[:, None]
        for each in (probabilities, visits)
    )
    slots = to_device(np.array([member.slot for member in members]), work.device)
    return slots, experts * (mean_probability * mean_visits).sum(-1)
