"""Which examples a step trains on, and how workers and micro-batches share them."""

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


def computed_tokens(slots: Array, shared: bool = True) -> int:
    """Tokens that one pass over these sequences computes."""
    slots = slots.ravel()
    prompts = slots["prompt_length"][np.unique(slots["prompt_hash"], return_index=True)[1] if shared else slice(None)]
    return int((prompts - 1).sum(dtype=np.int64) + slots["length"].sum(dtype=np.int64))


def longest_example(slots: Array, shared: bool = True) -> int:
    """An upper bound on the tokens of any one example, which cannot be split."""
    same = (slots["prompt_hash"] == slots["prompt_hash"][:, :1]) & (np.arange(slots.shape[1]) > 0) & shared
    return int((slots["length"] + slots["prompt_length"] * ~same).sum(axis=1).max())


def divide(slots: Array, trained: int, workers: int, budget: int, shared: bool) -> list[list[list[int]]]:
    """For each worker, micro-batches of example numbers: even in tokens, with a prompt's examples together."""

    def size(examples: list[int]) -> int:
        return computed_tokens(slots[examples, :trained], shared)

    def work(examples: list[int]) -> int:
        return 3 * size(examples) + int(slots[examples, trained:]["length"].sum())

    limit = min(budget, math.ceil(size(list(range(len(slots)))) / workers))
    units: list[list[int]] = []
    open_units: dict[int, list[int]] = {}
    for example, prompt in enumerate(slots["prompt_hash"][:, 0].tolist()):
        unit = open_units.get(prompt) if shared else None
        if unit is None or size([*unit, example]) > limit:
            unit = open_units[prompt] = []
            units.append(unit)
        unit.append(example)
    loads = [0] * workers
    shares: list[list[list[int]]] = [[] for _ in range(workers)]
    filled: list[list[int]] = [[] for _ in range(workers)]
    for unit in sorted(units, key=work, reverse=True):
        worker, tokens = loads.index(min(loads)), size(unit)
        loads[worker] += work(unit)
        place = next((at for at, used in enumerate(filled[worker]) if used + tokens <= budget), len(filled[worker]))
        if place == len(filled[worker]):
            shares[worker].append([])
            filled[worker].append(0)
        shares[worker][place] += unit
        filled[worker][place] += tokens
    return shares
