"""Summed log-probs of sequences. Backbone and head run inside one `forward`, which is what DDP and FSDP wrap."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raykto.workers.model.cpu.recompute import keeping_recipes
from raykto.workers.model.head import Head
from raykto.workers.model.loading.spec import Precision
from raykto.workers.model.packed.attention import TREE, use_attention
from raykto.workers.model.packed.packing import Packer
from raykto.workers.model.passes import MOST_PADDING, Item, Pass, rows_within
from raykto.workers.model.path import Path
from raykto.workers.model.router import balance_losses
from raykto.workers.model.transforms.base import Settings
from raykto.workers.model.transforms.compilation import compile_tokenwise
from raykto.workers.model.transforms.stack import Stack
from raykto.workers.records import Array, Sequence

SCORING_BUDGET = {"cpu": 2048, "cuda": 16384}  # tokens in a pass without gradients


class LogProbs(nn.Module):
    def __init__(
        self,
        model: Any,
        precision: Precision,
        device: torch.device,
        router_weight: float = 0.0,
        checkpointing: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.precision, self.device = model, precision, device
        self.router_weight, self.checkpointing = router_weight, checkpointing
        self.padding = MOST_PADDING
        self._stack = Stack(model)
        self._text = model.config.get_text_config()
        # SDPA silently leaves soft-capping out.
        is_capped = getattr(self._text, "attn_logit_softcapping", None)
        self._own_attention = "eager" if is_capped else self._text._attn_implementation
        model.eval()  # no dropout or router noise, or the policy would differ from its own reference
        for module in model.modules():
            if type(module).__name__ == "Linear4bit":
                module.train()  # in eval mode bitsandbytes repacks CPU weights for inference, for good
        self.use(Path())

    def use(self, path: Path, scale: float = 1.0, cap: float | None = None) -> None:
        self.path = path
        self.head = Head(scale, cap, compile_tokenwise if path.compiled else lambda function: function)
        use_attention(self.model, TREE if path.packed else self._own_attention)
        self._stack.apply(Settings(path, self.precision, self.device, self.checkpointing))

    def passes(self, trained: list[Item], scored: list[Item], budget: int) -> list[Pass]:
        """To be run in order, once. Those with gradients, for `trained`, come first."""
        if self.path.kernel:
            window = getattr(self._text, "sliding_window", None)
            return Packer(self.path.kernel, window, self.device).pack(trained, scored, budget)
        return [
            *rows_within(trained, True, budget, self.device, self.padding),
            *rows_within(scored, False, budget, self.device, self.padding),
        ]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def forward(self, passes: list[Pass], slots: int, per_token: bool = False) -> Tensor:
        """[2, slots]: log-probs and router losses. `per_token`, a sequence's slot is that of its first token."""
        result = torch.zeros(2, slots, dtype=torch.float64, device=self.device)
        with self.autocast(), keeping_recipes() if self.path.fusion == "cpu kernels" else nullcontext():
            for work in passes:
                with nullcontext() if work.with_gradient else torch.no_grad():
                    share = self._run(work, slots, per_token)
                result = result + share
        return result

    def _run(self, work: Pass, slots: int, per_token: bool) -> Tensor:
        balancing = bool(self.router_weight) and torch.is_grad_enabled()
        inputs: dict[str, Any] = {"input_ids": work.ids, "use_cache": False}
        if work.layout:
            # With a mask given, transformers does not search the positions for packed sequences: a host sync.
            inputs |= {"position_ids": work.positions, "attention_mask": torch.ones_like(work.ids)}
            inputs |= {"tree_layout": work.layout}
            inputs |= {"scored_rows": work.distinct_rows} if self.path.fusion == "cpu kernels" else {}
        if hasattr(self._text, "output_router_logits"):
            inputs["output_router_logits"] = balancing
        output, logps = self._predict(inputs, work)
        if work.layout:
            work.layout.stop_keeping()
        logps = logps.double()[work.uses]
        sums = balance = torch.zeros(slots, dtype=torch.float64, device=self.device)
        if balancing:
            owners, losses = balance_losses(output.router_logits, work, self.model.config)
            balance = balance.index_add(0, owners, losses.double())
        owners = work.slots + work.places if per_token else work.slots
        return torch.stack([sums.index_add(0, owners, logps.where(work.has_gradient, logps.detach())), balance])

    def _predict(self, inputs: dict[str, Any], work: Pass) -> tuple[Any, Tensor]:
        """The model's output, and the log-prob of each of the pass's targets."""
        if not self.path.blocked_head:
            output = self.model(**inputs)
            logits = output.logits.flatten(0, 1)[work.rows].float()
            return output, -nn.functional.cross_entropy(logits, work.targets, reduction="none")
        linear, taken = self.model.get_output_embeddings(), []

        def take(module: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
            """Take the head's input, and leave it no position to project."""
            taken.append(arguments[0])
            return arguments[0][:, :0].detach()

        with linear.register_forward_pre_hook(take):
            output = self.model(**inputs)
        return output, self.head(taken[0].flatten(0, 1)[work.rows], linear, work.targets)

    @torch.no_grad()
    def score(self, sequences: list[Sequence], budget: int) -> Array:
        """The log-prob of every completion token in turn; 0 where one is not scored."""
        starts = np.cumsum([0, *(len(sequence.completion) for sequence in sequences)]).tolist()
        passes = self.passes([], list(zip(starts, sequences, strict=False)), budget)
        return self(passes, starts[-1], per_token=True)[0].cpu().numpy()

    @torch.no_grad()
    def generate(self, prompt: Array, tokens: int, stop: list[int]) -> list[int]:
        use_attention(self.model, self._own_attention)
        ids = torch.tensor(prompt, dtype=torch.int64, device=self.device)[None]
        try:
            with self.autocast(), torch.compiler.set_stance("force_eager"):
                answer = self.model.generate(
                    input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False,
                    eos_token_id=stop or None, pad_token_id=stop[0] if stop else 0, use_cache=True,
                )  # fmt: skip
        finally:
            use_attention(self.model, TREE if self.path.packed else self._own_attention)
        return answer[0, len(prompt) :].tolist()
