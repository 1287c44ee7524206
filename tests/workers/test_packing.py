import copy

import numpy as np
import pytest
import torch

from raykto.workers.model import attention, cpu_attention, head
from raykto.workers.model.comparison import choose_path
from raykto.workers.model.logprobs import LogProbs, Path
from raykto.workers.model.packing import pack, packs_within, rows_within
from raykto.workers.model.remaking import keeping_recipes, with_recipe
from raykto.workers.records import Sequence
from tests.support import plain, tiny

CPU = torch.device("cpu")


def random_forest(seed):
    """Sequences with gradients, and others behind the same prompts. Prompts and answers may be one token long."""
    rng = np.random.RandomState(seed)

    def tokens(most):
        return rng.randint(4, tiny.VOCABULARY, rng.choice([1, rng.randint(1, most)], p=[0.2, 0.8])).astype(np.int32)

    prompts = [tokens(30) for _ in range(rng.randint(1, 5))]
    trained = [Sequence(prompt, tokens(20)) for prompt in prompts for _ in range(rng.randint(1, 4))]
    trained = [trained[at] for at in rng.permutation(len(trained))]
    items = list(enumerate(trained + [Sequence(sequence.prompt, tokens(20)) for sequence in trained]))
    return items[: len(trained)], items[len(trained) :]


def check_against_plain(logprobs, own, seed):
    trained, riding = random_forest(seed)
    first = pack(trained, CPU)
    found = logprobs([first], 2 * len(trained), pack(riding, CPU, first))[0]
    expected = torch.stack([plain.logp(own, each.prompt, each.completion) for _, each in trained + riding])
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)
    weights = torch.randn(len(found), generator=torch.Generator().manual_seed(seed))
    (found * weights).sum().backward()  # the second half must add nothing
    (expected * weights)[: len(trained)].sum().backward()
    plain.assert_same_gradients(logprobs.model, own)


def wrapped(path, **sizes):
    own = tiny.build_model(**sizes).eval()
    logprobs = LogProbs(copy.deepcopy(own), "fp32", CPU)
    logprobs.use(path)
    return logprobs, own


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_random_trees_equal_plain_sequences(seed, fused, checkpointing, monkeypatch):
    monkeypatch.setitem(head.BLOCK_LOGITS, "cpu", 1)
    monkeypatch.setattr(cpu_attention, "QUERIES", 7 if seed % 2 else 256)
    monkeypatch.setattr(cpu_attention, "SMALL_BLOCK", 200)
    logprobs, own = wrapped(Path(True, fused, True, "by hand" if fused else "none"), tie_word_embeddings=seed % 2 == 0)
    if checkpointing:
        logprobs.checkpoint_activations()
    check_against_plain(logprobs, own, seed)


def flash_attention_contract(query, key, value, query_offsets, key_offsets, longest_query, longest_key, **options):
    """What FlashAttention documents for variable lengths: the mask is aligned at the last query and last key."""
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    assert (query_offsets.diff().max(), key_offsets.diff().max()) == (longest_query, longest_key)
    assert options.get("enable_gqa") or query.shape[1] == key.shape[1]
    left, right = options["window_size"]
    outputs = []
    for q, k, v in zip(
        query.split(query_offsets.diff().tolist()),
        *(x.split(key_offsets.diff().tolist()) for x in (key, value)),
        strict=True,
    ):
        ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
        mask = (ahead <= right) & ((ahead >= -left) | (left == -1))
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        output = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, scale=options["scale"], enable_gqa=True
        )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize(
    ("seed", "window", "groups_heads"), [(0, None, True), (1, None, False), (2, 5, True), (3, 5, False)]
)
def test_the_gpu_kernels_indexes(seed, window, groups_heads, monkeypatch):
    monkeypatch.setattr(attention, "_varlen_kernel", lambda: (flash_attention_contract, groups_heads))
    monkeypatch.setattr(attention, "by_segment", lambda *a, scale, window, **_: attention.by_varlen(*a, scale, window))
    check_against_plain(*wrapped(Path(True, False, True), family="mistral", sliding_window=window), seed)


def test_the_real_varlen_call_accepts_our_arguments():
    trained, _ = random_forest(0)
    layout = pack(trained, torch.device("meta")).layout
    query, key = (torch.empty(1, heads, layout.tokens, 16, device="meta", dtype=torch.bfloat16) for heads in (4, 2))
    assert attention.by_varlen(query, (key, key), (key, key), layout, 0.25, None).shape == (1, layout.tokens, 4, 16)


def test_compiled_code_is_right_and_never_compiles_for_a_new_shape(monkeypatch):
    graphs, compile = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=counting, **options))
    monkeypatch.setattr("raykto.workers.model.logprobs.speed_up_linears", lambda model: None)
    logprobs, own = wrapped(Path(True, True, True, "compiled"))
    counts = []
    for seed in range(5):
        check_against_plain(logprobs, own, seed)
        counts.append(len(graphs))
    assert counts[0] > 0 and counts[1] == counts[-1]


@pytest.mark.slow
def test_code_from_the_real_compiler_is_right():
    torch.compiler.reset()
    logprobs, own = wrapped(Path())
    assert choose_path(logprobs, 512, compiled=True).fusion == "compiled"
    logprobs.checkpoint_activations()
    for seed in range(2):
        check_against_plain(logprobs, own, seed)


def test_backward_keeps_a_third_less_with_recipes():
    def kept(fusion):
        logprobs, _ = wrapped(Path(True, True, True, fusion), num_hidden_layers=6)
        with torch.profiler.profile(profile_memory=True) as profile:
            result = logprobs([pack([(0, Sequence(*np.arange(200, dtype=np.int32).reshape(2, -1)))], CPU)], 1)
        assert result.requires_grad
        return sum(event.self_cpu_memory_usage for event in profile.events())

    assert 0 < kept("by hand") < 0.67 * kept("none")


@pytest.mark.parametrize("changed", [False, True])
def test_a_recipe_serves_views_and_lapses_with_a_change_in_place(changed):
    x, weight = torch.randn(2, 3, requires_grad=True), torch.ones(2, requires_grad=True)
    with keeping_recipes():
        doubled = with_recipe(x * 2, lambda x: x * 2, x)
        doubled = doubled.add_(1) if changed else doubled
        (doubled[1, 1:] * weight).sum().backward()
    assert torch.equal(weight.grad, 2 * x[1, 1:] + changed)


def test_a_micro_batch_reads_nothing_back_from_the_device():
    """Tensors on the meta device have no values, so any host sync raises."""
    meta = torch.device("meta")
    logprobs = LogProbs(tiny.build_model().to(meta), "fp32", meta)
    logprobs.use(Path(True, False, True))
    trained, riding = random_forest(1)
    first = pack(trained, meta)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(head.BLOCK_LOGITS, "meta", 1 << 20)
        patch.setattr(logprobs, "autocast", lambda: torch.autocast("cpu", enabled=False))
        patch.setattr(torch, "is_autocast_enabled", lambda *_: False)
        patch.setattr("transformers.utils.generic.maybe_autocast", lambda *a, **k: torch.autocast("cpu", enabled=False))
        patch.setattr(attention, "by_segment", lambda *a, scale, window, **_: attention.by_varlen(*a, scale, window))
        logprobs([first], 2 * len(trained), pack(riding, meta, first)).sum().backward()
    assert logprobs.model.lm_head.weight.grad.is_meta


@pytest.mark.parametrize("budget", [1, 40, 10_000])
def test_passes_hold_every_sequence_once(budget):
    items = sum(random_forest(3), [])
    for passes in (packs_within(items, budget, CPU), rows_within(items, budget, CPU)):
        assert sorted(each.slot for work in passes for each in work.placed) == list(range(len(items)))
        assert sum(len(work.targets) for work in passes) == sum(len(each.completion) for _, each in items)
    padded = sum(work.ids.numel() for work in rows_within(items, budget, CPU))
    assert padded <= 1.12 * sum(len(each) for _, each in items)


def test_each_prompt_is_computed_once_and_memory_follows_completion_tokens():
    logprobs = LogProbs(tiny.build_model(vocab_size=150_000, max_position_embeddings=2048), "fp32", CPU)
    choose_path(logprobs, 2047)
    prompt = np.arange(1500, dtype=np.int32)
    work = pack([(at, Sequence(prompt, np.array([at + 5], np.int32))) for at in range(4)], CPU)
    assert work.ids.numel() == 1499 + 4
    with torch.profiler.profile(profile_memory=True) as profile:
        logprobs([work], 4).sum().backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 0.05 * 1500 * 150_000 * 4
