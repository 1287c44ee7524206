"""Forests through a model, against one whole sequence at a time."""

import numpy as np
import pytest
import torch

from raykto.workers.model import head
from raykto.workers.model.comparison import choose_path
from raykto.workers.model.cpu.recompute import keeping_recipes, with_recipe
from raykto.workers.model.logprobs import LogProbs
from raykto.workers.model.packed import blockwise
from raykto.workers.model.path import Path
from raykto.workers.records import Sequence
from tests.support import plain, tiny
from tests.support.forests import ATTENTIONS, CPU, check_against_plain, on_path, random_forest, summed


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("family", ATTENTIONS)
def test_random_forests_equal_whole_sequences(seed, family, monkeypatch):
    monkeypatch.setitem(head.BLOCK_LOGITS, "cpu", 1)
    monkeypatch.setattr(blockwise, "QUERIES", 7 if seed % 2 else 256)
    monkeypatch.setattr(blockwise, "SMALL_BLOCK", 200)
    path = Path("blockwise", seed % 5 > 0, "cpu kernels" if family in ("llama", "mistral") and seed % 3 else "none")
    logprobs, own = on_path(path, family, checkpointing=seed % 4 > 1, tie_word_embeddings=seed < 6)
    check_against_plain(logprobs, own, seed, budget=[3, 16, 1000][seed % 3])


@pytest.mark.parametrize("seed", range(4))
def test_scoring_alone_hands_keys_from_pass_to_pass(seed):
    logprobs, own = on_path(Path("blockwise", True, "cpu kernels"), "mistral", sliding_window=30)
    items = sum(random_forest(seed), [])
    expected = [plain.logp(own, each.prompt, each.completion, each.labels).item() for _, each in items]
    for budget in (1, 9, 1000):
        np.testing.assert_allclose(summed(logprobs, items, budget), expected, atol=1e-4)


def test_the_check_fails_where_branches_see_each_other(monkeypatch):
    monkeypatch.setattr(blockwise.Nodes, "seen_by", lambda keys, queries, _: keys.numbers <= queries.numbers[:, None])
    with pytest.raises(AssertionError):
        check_against_plain(*on_path(Path("blockwise", True)), seed=0)


def test_backward_keeps_a_third_less_with_recipes():
    def kept(fusion):
        logprobs, _ = on_path(Path("blockwise", True, fusion), num_hidden_layers=6, head_dim=8)
        passes = logprobs.passes([(0, Sequence(*np.arange(200, dtype=np.int32).reshape(2, -1)))], [], 1)
        with torch.profiler.profile(profile_memory=True) as profile:
            result = logprobs(passes, 1)
        assert result.requires_grad
        return sum(event.self_cpu_memory_usage for event in profile.events())

    assert 0 < kept("cpu kernels") < 0.67 * kept("none")


@pytest.mark.parametrize("changed", [False, True])
def test_a_recipe_serves_views_and_lapses_with_a_change_in_place(changed):
    x, weight = torch.randn(2, 3, requires_grad=True), torch.ones(2, requires_grad=True)
    with keeping_recipes():
        doubled = with_recipe(x * 2, lambda x: x * 2, x)
        doubled = doubled.add_(1) if changed else doubled
        (doubled[1, 1:] * weight).sum().backward()
    assert torch.equal(weight.grad, 2 * x[1, 1:] + changed)


def test_each_prompt_is_computed_once_and_memory_follows_completion_tokens():
    logprobs = LogProbs(tiny.build_model(vocab_size=150_000, max_position_embeddings=2048), "fp32", CPU)
    choose_path(logprobs, 2047)
    prompt = np.arange(1500, dtype=np.int32)
    [work] = logprobs.passes([(at, Sequence(prompt, np.array([at + 5], np.int32))) for at in range(4)], [], 1)
    assert work.ids.numel() == 1500
    with torch.profiler.profile(profile_memory=True) as profile:
        logprobs([work], 4).sum().backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 0.05 * 1500 * 150_000 * 4
