"""Summed log-probs of sequences. Backbone and head run inside one `forward`, which is what DDP and FSDP wrap."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from raykto.workers.model.attention import TREE, use_attention
from raykto.workers.model.cpu_linear import speed_up_linears
from raykto.workers.model.fusion import Fusion, compiler, fuse
from raykto.workers.model.head import Head
from raykto.workers.model.last_layer import skip_unscored_rows
from raykto.workers.model.loading import decoder_layers, language_model
from raykto.workers.model.packing import MOST_PADDING, Item, Pass, packs_within, rows_within
from raykto.workers.model.remaking import keeping_recipes
from raykto.workers.model.router import balance_losses
from raykto.workers.model.spec import Precision
from raykto.workers.records import Array

SCORING_BUDGET = {"cpu": 2048, "cuda": 16384}  # tokens in a pass without gradients


@dataclass(frozen=True)
class Path:
    """How sequences go through a model. The default is the model's own forward."""

    packed: bool = False
    fused_attention: bool = False
    blocked_head: bool = False
    fusion: Fusion = "none"

    def __str__(self) -> str:
        notes = {
            "per-segment attention": self.packed and not self.fused_attention,
            "the model's own head": not self.blocked_head,
            "compiled": self.fusion == "compiled",
        }
        return ", ".join(["packed" if self.packed else "unshared", *(note for note, holds in notes.items() if holds)])


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


class LogProbs(nn.Module):
    def __init__(self, model: Any, precision: Precision, device: torch.device, router_weight: float = 0.0) -> None:
        super().__init__()
        self.model, self.precision, self.device, self.router_weight = model, precision, device, router_weight
        self.path, self.head, self.padding = Path(), Head(1.0, None, compiler("none")), MOST_PADDING
        self._skips_rows, text = False, model.config.get_text_config()
        # SDPA silently leaves soft-capping out.
        self.own_attention = "eager" if getattr(text, "attn_logit_softcapping", None) else text._attn_implementation
        model.eval()  # no dropout or router noise, or the policy would differ from its own reference
        for module in model.modules():
            if type(module).__name__ == "Linear4bit":
                module.train()  # in eval mode bitsandbytes repacks CPU weights for inference, for good
        if device.type == "cpu":
            speed_up_linears(model)

    def checkpoint_activations(self) -> None:
        """transformers' own switch works only in training mode, with dropout on."""
        for layer in decoder_layers(self.model):
            layer.forward = partial(_recomputed, layer.forward)

    def use(self, path: Path, scale: float = 1.0, cap: float | None = None) -> None:
        self.path, self.head = path, Head(scale, cap, compiler(path.fusion))
        use_attention(self.model, TREE if path.packed else self.own_attention)
        fuse(language_model(self.model), path.fusion)
        self._skips_rows = path.fusion != "none" and skip_unscored_rows(self.model)

    def passes(self, items: list[Item], budget: int) -> list[Pass]:
        if self.path.packed:
            return packs_within(items, budget, self.device)
        return rows_within(items, budget, self.device, self.padding)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def forward(self, passes: list[Pass], slots: int, without_gradient: Pass | None = None) -> Tensor:
        """[2, slots]: log-probs and router losses. `without_gradient` continues the prompts of the only pass."""
        result = torch.zeros(2, slots, dtype=torch.float64, device=self.device)
        shared = passes[0].layout if without_gradient else None
        if shared:
            shared.kept = []
        with self.autocast(), keeping_recipes() if self.path.fusion == "by hand" else nullcontext():
            for work in passes:
                result = result + self._run(work, slots)
            if shared and without_gradient:
                with torch.no_grad():
                    mismatched = self._run(without_gradient, slots)
                result, shared.kept = result + mismatched, None
        return result

    def _run(self, work: Pass, slots: int) -> Tensor:
        balancing = bool(self.router_weight) and torch.is_grad_enabled()
        inputs: dict[str, Any] = {"input_ids": work.ids, "use_cache": False}
        if work.layout:
            # With a mask given, transformers does not search the positions for packed sequences: a host sync.
            inputs |= {"position_ids": work.positions, "attention_mask": torch.ones_like(work.ids)}
            inputs |= {"tree_layout": work.layout, "fused_attention": self.path.fused_attention}
            inputs |= {"scored_rows": work.picks} if self._skips_rows else {}
        if hasattr(self.model.config.get_text_config(), "output_router_logits"):
            inputs["output_router_logits"] = balancing
        if self.path.blocked_head:
            output, hidden = self._up_to_head(inputs)
            logps = self.head(hidden.flatten(0, 1)[work.picks], self.model.get_output_embeddings(), work.targets)
        else:
            output = self.model(**inputs)
            logps = -nn.functional.cross_entropy(
                output.logits.flatten(0, 1)[work.picks].float(), work.targets, reduction="none"
            )
        sums = balance = torch.zeros(slots, dtype=torch.float64, device=self.device)
        if balancing:
            owners, losses = balance_losses(output.router_logits, work, self.model.config)
            balance = balance.index_add(0, owners, losses.double())
        return torch.stack([sums.index_add(0, work.slots, logps.double()), balance])

    def _up_to_head(self, inputs: dict[str, Any]) -> tuple[Any, Tensor]:
        """Run the whole model, but take the head's input and leave it no position to project."""
        taken = []

        def take(module: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            taken.append(arguments[0])
            return arguments[0][:, :0].detach()

        with self.model.get_output_embeddings().register_forward_pre_hook(take):
            return self.model(**inputs), taken[0]

    @torch.no_grad()
    def score(self, items: list[Item], budget: int) -> Array:
        """Log-probs of sequences numbered from 0."""
        sums = [self([work], len(items))[0] for work in self.passes(items, budget)]
        return torch.stack(sums).sum(0).cpu().numpy() if sums else np.empty(0)

    @torch.no_grad()
    def generate(self, prompt: Array, tokens: int, stop: list[int]) -> list[int]:
        use_attention(self.model, self.own_attention)
        ids = torch.tensor(prompt, dtype=torch.int64, device=self.device)[None]
        try:
            with self.autocast(), torch.compiler.set_stance("force_eager"):
                answer = self.model.generate(
                    input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False,
                    eos_token_id=stop or None, pad_token_id=stop[0] if stop else 0, use_cache=True,
                )  # fmt: skip
        finally:
            use_attention(self.model, TREE if self.path.packed else self.own_attention)
        return answer[0, len(prompt) :].tolist()
