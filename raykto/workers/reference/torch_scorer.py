"""Scores with the trainer's own forward pass."""

import torch

from raykto.workers.model import devices
from raykto.workers.model.comparison import choose_path
from raykto.workers.model.cpu.linear import lay_out_for_scoring
from raykto.workers.model.loading.adapters import trained_adapter
from raykto.workers.model.loading.weights import keep_residual_in_fp32, load_weights
from raykto.workers.model.logprobs import SCORING_BUDGET, LogProbs
from raykto.workers.records import Array, Sequence
from raykto.workers.reference.scorer import Scorer, ScorerSpec


class TorchScorer(Scorer):
    def __init__(self, spec: ScorerSpec) -> None:
        devices.set_up(spec.threads)
        device = torch.device("cuda" if spec.gpus else "cpu")
        model = load_weights(spec.model, devices.frozen_dtype(spec.precision), device)
        if spec.model.adapter:
            trained_adapter(model, spec.model, trainable=False)
        keep_residual_in_fp32(model)
        if device.type == "cpu" and spec.precision == "fp32":
            lay_out_for_scoring(model)
        self.logprobs = LogProbs(model.requires_grad_(False), spec.precision, device)
        choose_path(self.logprobs, spec.max_length, spec.unshared, spec.compile)

    def token_logps(self, sequences: list[Sequence]) -> Array:
        return self.logprobs.score(sequences, SCORING_BUDGET[self.logprobs.device.type])
