"""Attention over a packed tree, registered with transformers so that no model code is forked."""

import inspect
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from raykto.workers.model.cpu_attention import CpuTreeAttention
from raykto.workers.model.packing import Layout

TREE = "raykto_tree"


class Reach(NamedTuple):
    """Stands in for a mask. Some models tell their layers of a sliding window only through the mask."""

    window: int | None


def _reach(local_size: int | None = None, **_: Any) -> Reach:
    return Reach(local_size)


def use_attention(model: Any, implementation: str) -> None:
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config._attn_implementation = implementation


def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, cap: float | None, sinks: Tensor | None
) -> Tensor:
    """One segment, whose queries are the last of its keys."""
    keys = torch.arange(key.shape[2], device=key.device)
    distance = keys[key.shape[2] - query.shape[2] :, None] - keys
    visible = (distance >= 0) & (distance < (window or key.shape[2]))
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    if cap is None and sinks is None:
        return nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=visible, scale=scale)
    logits = (query @ key.transpose(2, 3)).float() * scale
    logits = (logits if cap is None else cap * (logits / cap).tanh()).masked_fill(~visible, -torch.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.float().view(1, -1, 1, 1).expand(*logits.shape[:3], 1)], dim=-1)
    return logits.softmax(-1)[..., : key.shape[2]].to(value.dtype) @ value


def by_segment(
    query: Tensor, own: tuple[Tensor, ...], prefixes: tuple[Tensor, ...], layout: Layout, **how: Any
) -> Tensor:
    """The general kernel. Attention weights are recomputed for backward, not kept."""
    attend = partial(checkpoint, _attend, use_reentrant=False) if query.requires_grad else _attend
    outputs = []
    for start, end, prefix_start, prefix_end in layout.segments:
        key, value = (
            torch.cat([before[:, :, prefix_start:prefix_end], mine[:, :, start:end]], dim=2)
            for before, mine in zip(prefixes, own, strict=True)
        )
        outputs.append(attend(query[:, :, start:end], key, value, **how))
    return torch.cat(outputs, dim=2).transpose(1, 2)


@cache
def _varlen_kernel() -> tuple[Any, bool]:
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn, "enable_gqa" in inspect.signature(varlen_attn).parameters


def by_varlen(
    query: Tensor,
    own: tuple[Tensor, ...],
    prefixes: tuple[Tensor, ...],
    layout: Layout,
    scale: float,
    window: int | None,
) -> Tensor:
    """One FlashAttention call. Its causal mask ends at the last key, so a prefix in front is seen whole."""
    kernel, groups_heads = _varlen_kernel()
    gather, query_offsets, key_offsets, longest_query = layout.varlen
    pairs = zip(prefixes, own, strict=True)
    key, value = (
        (torch.cat(pair, dim=2) if layout.parent else pair[1])[0].transpose(0, 1).index_select(0, gather)
        for pair in pairs
    )
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if groups_heads:
        options["enable_gqa"] = True
    else:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    queries = query[0].transpose(0, 1).contiguous()
    return kernel(queries, key, value, query_offsets, key_offsets, longest_query, layout.longest, **options)[None]


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Reach | None,
    *,
    tree_layout: Layout,
    fused_attention: bool,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The layout comes with each call, so activation checkpointing replays the right one."""
    layout, device = tree_layout, query.device.type
    if torch.is_autocast_enabled(device):
        query, key, value = (each.to(torch.get_autocast_dtype(device)) for each in (query, key, value))
    own = prefixes = key, value
    if layout.kept is not None:
        layout.kept.append((key.detach(), value.detach()))
    if layout.parent:
        assert layout.parent.kept
        prefixes = layout.parent.kept.pop(0)
    scale = scaling or query.shape[-1] ** -0.5
    window = attention_mask.window if attention_mask else None
    window = window if window and window < layout.longest else None
    if fused_attention and softcap is None and s_aux is None and key.shape[-1] == value.shape[-1]:
        if device == "cuda" and query.dtype == torch.bfloat16:
            return by_varlen(query, own, prefixes, layout, scale, window), None
        if device == "cpu" and window is None:
            return CpuTreeAttention.apply(query, key, value, prefixes if layout.parent else None, layout, scale), None
    return by_segment(query, own, prefixes, layout, scale=scale, window=window, cap=softcap, sinks=s_aux), None


AttentionInterface.register(TREE, tree_attention)
AttentionMaskInterface.register(TREE, _reach)
