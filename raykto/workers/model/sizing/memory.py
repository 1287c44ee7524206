"""Estimates memory per device, and chooses sharding, activation checkpointing and the micro-batch to fit it."""

from dataclasses import dataclass, replace

from raykto.workers.config import Config
from raykto.workers.errors import UsageError
from raykto.workers.model.loading.spec import Precision, Shape

GB = 1e9
RUNTIME = 1.0 * GB  # libraries, workspaces and one block of logits
SLACK = 1.25  # on activations: temporaries and fragmentation
USABLE = 0.9
LARGEST_BUDGET = {False: 8192, True: 32768}  # by whether on a GPU; more tokens gain nothing


@dataclass(frozen=True)
class Fit:
    budget: int  # tokens with gradients in one micro-batch; a longer example goes alone
    checkpointing: bool
    sharded: bool

    def __str__(self) -> str:
        notes = {f"micro-batches of {self.budget:,} tokens": True, "FSDP2": self.sharded}
        notes["activation checkpointing"] = self.checkpointing
        return ", ".join(note for note, holds in notes.items() if holds)

    def smaller(self, longest: int, may_shard: bool) -> "Fit | None":
        """The next thing to try after running out of memory."""
        if self.budget > longest:
            return replace(self, budget=max(longest, self.budget // 2))
        if not self.checkpointing:
            return replace(self, checkpointing=True)
        return replace(self, sharded=True) if may_shard and not self.sharded else None


@dataclass(frozen=True)
class Footprint:
    shape: Shape
    precision: Precision
    quantize: bool = False
    recomputes: bool = False  # norms' and MLPs' results are computed again for backward, not kept

    @property
    def _width(self) -> int:
        return 2 if self.precision == "bf16" else 4

    def frozen_weights(self) -> float:
        ends = self.shape.embedding_parameters
        return ends * self._width + (self.shape.parameters - ends) * (0.55 if self.quantize else self._width)

    def state(self, shards: int) -> float:
        """Weights, gradients and AdamW's two moments."""
        shape = self.shape
        whole = self.frozen_weights() + 16 * shape.lora_parameters if shape.lora_parameters else 16 * shape.parameters
        if shards > 1:  # two layers and the embeddings are gathered at a time, with their gradients
            gathered = 2 * shape.layer_parameters + shape.embedding_parameters
            return whole / shards + 2 * self._width * gathered + 4 * shape.layer_parameters
        bf16_copies = 2 * shape.parameters if self.precision == "bf16" and not shape.lora_parameters else 0
        return whole + bf16_copies + (0 if shape.lora_parameters else 4 * shape.embedding_parameters)

    def per_token(self, checkpointing: bool) -> float:
        shape = self.shape
        keys = 2 * shape.key_width * self._width
        projected = 2 * shape.hidden + 2 * shape.query_width + 4 * shape.mlp_width
        layer = 4 * 4 * shape.hidden + projected * self._width + keys
        if checkpointing:
            return SLACK * (shape.layers * (4 * shape.hidden + keys) + 2 * layer)
        kept = 4 * 2 * (shape.hidden + shape.query_width + shape.mlp_width) + keys if self.recomputes else layer
        return SLACK * shape.layers * kept

    def training(self, fit: Fit, workers: int, tokens: int) -> float:
        buckets = 4 * (self.shape.lora_parameters or self.shape.parameters)  # DDP's, beside accumulating gradients
        state = self.state(workers) if fit.sharded else self.state(1) + (buckets if workers > 1 else 0)
        return RUNTIME + state + tokens * self.per_token(fit.checkpointing)

    def scoring(self, tokens: int) -> float:
        """For sequences of `tokens`: two layers' activations, and the keys and values that passes hand on."""
        handed_on = self.shape.layers * 2 * self.shape.key_width * self._width
        return RUNTIME + self.frozen_weights() + tokens * (2 * self.per_token(False) / self.shape.layers + handed_on)


def may_shard(config: Config, workers: int) -> bool:
    return workers > 1 and config.sharding != "ddp" and not config.lora.quantize


def choose_fit(footprint: Footprint, config: Config, workers: int, memory: float, gpu: bool, longest: int) -> Fit:
    """The fastest arrangement that holds the longest example in `memory` bytes."""
    shardings = ((True,) if config.sharding == "fsdp" else (False, True)) if may_shard(config, workers) else (False,)
    wanted = config.activation_checkpointing
    options = [
        Fit(0, redo, sharded) for sharded in shardings for redo in ((False, True) if wanted is None else (wanted,))
    ]
    for fit in options:
        room = (USABLE * memory - footprint.training(fit, workers, 0)) / footprint.per_token(fit.checkpointing)
        if room >= max(longest, config.micro_batch_tokens or 0):
            # A power of two, so that a little more or less free memory seldom changes the rounding of a run.
            automatic = max(longest, min(1 << int(room).bit_length() - 1, LARGEST_BUDGET[gpu]))
            return replace(fit, budget=config.micro_batch_tokens or automatic)
    if config.micro_batch_tokens and footprint.training(options[-1], workers, longest) <= USABLE * memory:
        return replace(options[-1], budget=config.micro_batch_tokens)  # the user's word against an estimate
    raise UsageError(
        f"Training needs about {footprint.training(options[-1], workers, longest) / GB:.1f} GB per worker, and each "
        f"has {memory / GB:.1f} GB. Train an adapter (--lora.rank 16, and --lora.quantize for less still), shard "
        "over more --workers, or lower --max_length."
    )
