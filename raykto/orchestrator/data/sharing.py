"""How many tokens a run's steps compute as prefix trees, and how many they would one sequence at a time."""

from dataclasses import dataclass

from raykto.orchestrator.data.dataset import Data
from raykto.workers.config import Config
from raykto.workers.model.packed.forest import tree_tokens
from raykto.workers.plan import load_sequences
from raykto.workers.training.batches import Batches

SAMPLE_EXAMPLES = 1024


@dataclass(frozen=True)
class Sharing:
    """For trained sequences, with each step in one micro-batch. Beyond the sample, the counts are scaled up from it."""

    unshared: int
    shared: int
    largest_step: int

    @classmethod
    def count(cls, data: Data, config: Config) -> "Sharing":
        plan, batches = data.train, Batches(len(data.train), config)
        sampled = min(batches.steps, max(1, SAMPLE_EXAMPLES // config.batch_size))
        unshared, shared = [], []
        for step in range(1, sampled + 1):
            sequences = load_sequences(data.store, plan.slots[batches[step], : plan.trained].ravel())
            unshared.append(sum(len(sequence) - 1 for sequence in sequences))
            shared.append(unshared[-1] if config.unshared else tree_tokens(sequences))
        scale = batches.steps / sampled
        return cls(round(scale * sum(unshared)), round(scale * sum(shared)), max(shared))
