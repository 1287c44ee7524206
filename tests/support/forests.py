"""Random forests of sequences, and the check of a model's path against whole sequences."""

import copy

import numpy as np
import torch

from raykto.workers.model.logprobs import LogProbs
from raykto.workers.records import IGNORED, Sequence
from raykto.workers.reference.scorer import Scored
from tests.support import plain, tiny

CPU = torch.device("cpu")
WINDOWED = {"head_dim": 16, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# Between them: plain attention, a window, a soft cap, and sinks.
ATTENTIONS = {
    "llama": {"head_dim": 16},
    "mistral": {"head_dim": 16, "sliding_window": 5},
    "gemma2": WINDOWED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": None},
    "gpt_oss": WINDOWED | EXPERTS,
}


def random_forest(seed, longest=20):
    """Items with gradients, and items without. A sequence may leave another anywhere, go on from it, or repeat it."""
    rng = np.random.RandomState(seed)

    def tokens():
        count = rng.choice([1, rng.randint(1, longest)], p=[0.2, 0.8])
        return rng.randint(4, rng.choice([7, tiny.VOCABULARY]), count)

    sequences = []
    for _ in range(rng.randint(2, 16)):
        stem = sequences[rng.randint(len(sequences))].tokens if sequences and rng.rand() < 0.85 else tokens()
        stem = stem[: rng.choice([len(stem), rng.randint(1, len(stem) + 1)])]
        whole = (stem if len(stem) > 1 and rng.rand() < 0.15 else np.r_[stem, tokens()]).astype(np.int32)
        prompt = rng.choice([min(len(stem), len(whole) - 1), rng.randint(1, len(whole))])
        labels = np.where(rng.rand(len(whole) - prompt) < 0.3, IGNORED, whole[prompt:]) if rng.rand() < 0.2 else None
        if labels is not None:
            labels[0] = whole[prompt]
        sequences.append(Sequence(whole[:prompt], whole[prompt:], labels))
    items = list(enumerate(sequences[at] for at in rng.permutation(len(sequences))))
    trained = rng.randint(1, len(items))
    return items[:trained], items[trained:]


def prefixes(items):
    """Every distinct run of inputs from a sequence's start: one for each node of the forest."""
    return {tuple(each.tokens[:end].tolist()) for _, each in items for end in range(1, len(each))}


def on_path(path, family="llama", checkpointing=False, precision="fp32", device=CPU, **sizes):
    """A model on `path`, and a plain copy of it."""
    own = tiny.build_model(family, **ATTENTIONS.get(family, {}) | sizes).eval().to(device)
    own.set_attn_implementation("eager")
    logprobs = LogProbs(copy.deepcopy(own), precision, device, checkpointing=checkpointing)
    logprobs.use(path)
    return logprobs, own


def summed(logprobs, items, budget):
    sequences = [each for _, each in items]
    return Scored(logprobs.score(sequences, budget), np.array([len(each.completion) for each in sequences])).sums()


def check_against_plain(logprobs, own, seed, longest=20, budget=16, tolerance=1e-4):
    trained, scored = random_forest(seed, longest)
    logprobs.zero_grad(), own.zero_grad()
    found = logprobs(logprobs.passes(trained, scored, budget), len(trained + scored))[0]
    expected = torch.stack([plain.logp(own, each.prompt, each.completion, each.labels) for _, each in trained + scored])
    torch.testing.assert_close(found, expected, rtol=tolerance / 10, atol=tolerance)
    weights = torch.randn(len(found), generator=torch.Generator().manual_seed(seed)).to(found.device)
    (found * weights).sum().backward()  # the items without gradients must add nothing
    (expected * weights)[: len(trained)].sum().backward()
    plain.assert_same_gradients(logprobs.model, own, tolerance)
