"""Which examples a step trains on, and at what rate."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from raykto.workers.config import Config
from raykto.workers.prepare.pairing import GROUP
from raykto.workers.records import Array


@lru_cache(maxsize=4)
def _epoch_order(examples: int, seed: int, epoch: int) -> Array:
    whole = examples // GROUP
    groups = np.random.RandomState([seed, epoch]).permutation(whole)  # RandomState's stream never changes
    return np.concatenate([(groups[:, None] * GROUP + np.arange(GROUP)).ravel(), np.arange(whole * GROUP, examples)])


@dataclass(frozen=True)
class Batches:
    """The batch of step k is a function of k."""

    examples: int
    config: Config

    @property
    def per_epoch(self) -> int:
        return math.ceil(self.examples / self.config.batch_size)

    @property
    def steps(self) -> int:
        return self.config.max_steps or max(1, math.ceil(self.config.epochs * self.per_epoch - 1e-9))

    def __getitem__(self, step: int) -> Array:
        epoch, number = divmod(step - 1, self.per_epoch)
        size = self.config.batch_size
        return _epoch_order(self.examples, self.config.seed, epoch)[number * size : (number + 1) * size]

    def used(self) -> Array:
        return _epoch_order(self.examples, self.config.seed, 0)[: self.steps * self.config.batch_size]


def learning_rate_factor(config: Config, step: int, steps: int) -> float:
    """As transformers' schedules: the first step of a warm-up has rate 0."""
    done = step - 1
    if done < config.warmup_steps:
        return done / config.warmup_steps
    progress = (done - config.warmup_steps) / max(1, steps - config.warmup_steps)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[
        config.lr_schedule
    ]


def longest_example(slots: Array) -> int:
    """An upper bound on the tokens of any one example, which cannot be split."""
    same = (slots["prompt_hash"] == slots["prompt_hash"][:, :1]) & (np.arange(slots.shape[1]) > 0)
    return int((slots["length"] + slots["prompt_length"] * ~same).sum(axis=1).max())
