from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from raykto.workers.errors import ReferenceMismatch
from raykto.workers.records import Sequence
from raykto.workers.reference.scorer import disagreement
from raykto.workers.reference.vllm_scorer import checked


def vllm_output(logps=(-1.0, -2.0), ids=(1, 2, 3, 4), cached=1):
    scores = None if logps is None else np.array(logps, np.float32)[:, None]
    return SimpleNamespace(prompt_token_ids=ids, num_cached_tokens=cached), scores


def test_vllms_scores_are_those_of_scored_tokens():
    sequence = Sequence(np.array([1, 2]), np.array([3, 4]))
    assert checked(sequence, *vllm_output()).tolist() == [-1, -2]
    assert checked(replace(sequence, labels=np.array([3, -100])), *vllm_output()).tolist() == [-1, 0]


@pytest.mark.parametrize(
    "fault",
    [{"logps": each} for each in (None, [-1], [-1, 0.5], [-1, np.nan], [-1, -np.inf])]
    + [{"ids": [1, 2, 3, 5]}, {"cached": 2}, {"cached": None}],
)
def test_vllms_results_are_checked(fault):
    with pytest.raises(ReferenceMismatch):
        checked(Sequence(np.array([1, 2]), np.array([3, 4])), *vllm_output(**fault))


def test_the_bf16_tolerance_grows_with_length():
    tokens, zeros = np.array([300, 300, 10, 1]), np.zeros(4)
    assert disagreement(np.array([2.0, -3.0, 0.4, 0.2]), zeros, tokens, "bf16") is None
    assert disagreement(0.3 * tokens, zeros, tokens, "bf16") and disagreement(
        np.array([np.nan, 0, 0, 0]), zeros, tokens, "bf16"
    )
