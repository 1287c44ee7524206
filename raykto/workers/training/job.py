"""All that a training worker is told."""

from dataclasses import dataclass

from raykto.workers.config import Config
from raykto.workers.model.loading.spec import ModelSpec, Precision
from raykto.workers.model.sizing.memory import Fit
from raykto.workers.objectives.base import Objective
from raykto.workers.plan import Plan
from raykto.workers.prepare.tokenization import TokenizerSpec
from raykto.workers.records import Array
from raykto.workers.storage import LeaseToken, Location
from raykto.workers.token_store import TokenStore


@dataclass(frozen=True)
class Job:
    config: Config  # with learning_rate and max_length settled
    objective: Objective
    model: ModelSpec
    tokenizer: TokenizerSpec
    precision: Precision
    fit: Fit
    store: TokenStore
    train: Plan
    held_out: Plan | None
    output: Location
    scores_identity: str = ""
    sample_prompts: tuple[Array, ...] = ()
    threads: int = 1
    gpu: bool = False
    lease: LeaseToken | None = None  # None where the lock on the output cannot be lost
    only_saves: int | None = None  # the step whose checkpoint to save the model from, with no training
    ran_out_of_memory: bool = False  # so `fit` has been shrunk, and overrules a checkpoint's

    def require_lease(self) -> None:
        """Workers go on while their driver is paused or cut off, and must not write over its successor's files."""
        if self.lease:
            self.lease.require()

    @property
    def starts_as_reference(self) -> bool:
        return self.objective.needs_reference and self.config.reference.model is None
