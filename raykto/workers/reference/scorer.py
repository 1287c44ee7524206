"""The interface of a scoring engine, and how closely two sets of scores must agree."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import numpy as np

from raykto.workers.model.loading.spec import ModelSpec, Precision
from raykto.workers.records import Array, Sequence

Engine = Literal["vllm", "torch"]


@dataclass(frozen=True)
class ScorerSpec:
    engine: Engine
    model: ModelSpec
    precision: Precision
    max_length: int
    threads: int = 1
    gpus: int = 0
    unshared: bool = False
    compile: bool | None = None


class Scorer(ABC):
    @abstractmethod
    def token_logps(self, sequences: list[Sequence]) -> Array:
        """The log-prob of every completion token in turn; 0 where one is not scored."""

    def score(self, sequences: list[Sequence]) -> Array:
        """The summed log-prob of each completion."""
        return Scored(self.token_logps(sequences), np.array([len(each.completion) for each in sequences])).sums()


@dataclass(frozen=True)
class Scored:
    logps: Array  # of every completion token in turn
    lengths: Array
    seconds: float = 0.0

    def token_logps(self) -> list[Array]:
        return np.split(self.logps, np.cumsum(self.lengths)[:-1])

    def sums(self) -> Array:
        return np.add.reduceat(self.logps, np.cumsum(self.lengths) - self.lengths, dtype=np.float64)


def load_scorer(spec: ScorerSpec) -> Scorer:
    if spec.engine == "vllm":
        from raykto.workers.reference.vllm_scorer import VllmScorer

        return VllmScorer(spec)
    from raykto.workers.reference.torch_scorer import TorchScorer

    return TorchScorer(spec)


def disagreement(scores: Array, expected: Array, tokens: Array, precision: Precision) -> str | None:
    """Say how scores differ, where that is more than rounding explains."""
    gaps = np.nan_to_num(np.abs(scores - expected), nan=np.inf)
    if precision == "fp32":
        wrong = (gaps > 2e-3 + 2e-4 * tokens).any()
    else:
        # bf16 errors of about 0.05 nats a token mostly cancel, and one flipped expert can cost a nat or two.
        excess = gaps / (0.5 + 0.25 * np.sqrt(tokens) + 0.02 * tokens)
        wrong = (excess > 5).any() or (excess > 1).sum() > max(1, len(excess) // 4)
    worst = int(np.argmax(gaps))
    return f"by up to {gaps[worst]:.3g} nats on a sequence of {tokens[worst]} tokens" if wrong else None
