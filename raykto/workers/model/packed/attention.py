"""Attention over a forest, registered with transformers so that no model code is forked."""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

TREE = "raykto_tree"
KeysAndValues = tuple[Tensor, Tensor]


class Layout:
    """What attention needs to know of one pass. It is no dataclass, because DDP and FSDP take those apart.

    A pass's keys stand behind those of earlier passes' nodes that it attends to. Layer by layer it takes them from
    `past`, and leaves the rows `keep` in `kept`, which is the next pass's `past`.
    """

    def __init__(self, masks: dict[int | None, Any], keep: Tensor, past: Any, kept: Any) -> None:
        self.masks = masks  # by sliding window
        self.keep, self.past, self.kept = keep, past, kept

    def with_past(self, key: Tensor, value: Tensor) -> KeysAndValues:
        if self.past is not None:
            past_key, past_value = self.past.pop(0)
            key, value = torch.cat([past_key, key], dim=2), torch.cat([past_value, value], dim=2)
        self.kept.append((key.detach().index_select(2, self.keep), value.detach().index_select(2, self.keep)))
        return key, value

    def stop_keeping(self) -> None:
        """Activation checkpointing replays the pass, and nothing reads what that would keep."""
        self.kept = deque(maxlen=0)


class Reach(NamedTuple):
    """Stands in for a mask. Some models tell their layers of a sliding window only through the mask."""

    window: int | None


def _reach(local_size: int | None = None, **_: Any) -> Reach:
    return Reach(local_size)


def use_attention(model: Any, implementation: str) -> None:
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config._attn_implementation = implementation


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Reach | None,
    *,
    tree_layout: Layout,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The layout comes with each call, so activation checkpointing replays the right one."""
    device = query.device.type
    if torch.is_autocast_enabled(device):
        query, key, value = (each.to(torch.get_autocast_dtype(device)) for each in (query, key, value))
    key, value = tree_layout.with_past(key, value)
    mask = tree_layout.masks[attention_mask.window if attention_mask else None]
    return mask.attend(query, key, value, scaling or query.shape[-1] ** -0.5, softcap, s_aux), None


AttentionInterface.register(TREE, tree_attention)
AttentionMaskInterface.register(TREE, _reach)
