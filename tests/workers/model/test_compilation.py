"""What can be shown of the GPU step without a GPU."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import torch

from raykto.workers.model import head
from raykto.workers.model.comparison import choose_path
from raykto.workers.model.logprobs import LogProbs
from raykto.workers.model.path import Path
from tests.support import local, plain, tiny
from tests.support.forests import ATTENTIONS, CPU, check_against_plain, on_path, random_forest, summed

LAYERS = 4


def layer_graphs(graphs):
    return [graph for graph in graphs if "attention" in graph.code]


def deep(family):
    kinds = ATTENTIONS[family].get("layer_types")
    return {"num_hidden_layers": LAYERS} | ({"layer_types": kinds * 2} if kinds else {})


@pytest.mark.parametrize(("kernel", "family"), [("flex", "llama"), ("flex", "gemma2"), ("blockwise", "mistral")])
def test_a_layer_is_one_graph_for_all_layers_and_batch_shapes(graphs, kernel, family):
    """Layers are compiled with `fullgraph`, so a graph break raises."""
    path = Path(kernel, True, "compiled layers")
    logprobs, own = on_path(path, family, checkpointing=family == "llama", max_position_embeddings=2048, **deep(family))
    check_against_plain(logprobs, own, 0)
    compiled = len(graphs)
    for seed, longest in enumerate([3, 20, 120, 200], 1):
        check_against_plain(logprobs, own, seed, longest, budget=300)
    kinds = len(set(ATTENTIONS[family].get("layer_types", ["one"])))
    assert len(graphs) == compiled
    # With gradients, and behind a past. transformers' Hub kernels change a global in the first call, which adds one.
    assert 2 * kinds <= len(layer_graphs(graphs)) <= 2 * kinds + 1
    assert all("down_proj" in graph.code and "q_proj" in graph.code for graph in layer_graphs(graphs))


@pytest.mark.parametrize("family", ATTENTIONS)
def test_flex_attention_in_layers_that_are_not_compiled(graphs, family):
    logprobs, own = on_path(Path("flex", True), family, max_position_embeddings=2048)
    check_against_plain(logprobs, own, seed=2, budget=1000)
    compiled = len(graphs)
    check_against_plain(logprobs, own, seed=3, longest=120, budget=1000)
    assert len(graphs) == compiled > 0


@pytest.mark.parametrize("family", ["mixtral", "lora"])
def test_bf16_layers_compile_whole_with_experts_or_an_adapter(graphs, family):
    sizes = {"head_dim": 16} | ({"num_local_experts": 4} if family == "mixtral" else {})
    model = tiny.build_model("llama" if family == "lora" else family, **sizes)
    if family == "lora":
        peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    logprobs, results = LogProbs(model, "bf16", CPU, router_weight=family == "mixtral", checkpointing=True), []
    trained, scored = random_forest(3)
    for path in (Path("blockwise", True), Path("flex", True, "compiled layers")):
        logprobs.use(path)
        logprobs.zero_grad()
        output = logprobs(logprobs.passes(trained, scored, 1000), len(trained + scored))
        output.sum().backward()
        assert output[1].any() == (family == "mixtral")
        results.append((*output.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])))
    for expected, found in zip(*results, strict=True):
        assert (found - expected).norm() <= 0.1 * expected.norm()
    assert layer_graphs(graphs)


def test_the_scorer_compiles_its_layers_too(graphs, model, feedback, tmp_path):
    plans = [local.make_job(tmp_path, model=model, data=feedback, compile=each).train for each in (False, True)]
    np.testing.assert_allclose(plans[0].reference, plans[1].reference, atol=1e-4)
    assert 2 <= len(layer_graphs(graphs)) <= 3  # a first pass, and one behind a past


def test_a_layer_that_cannot_be_one_graph_has_its_norms_and_mlps_compiled(graphs):
    model = tiny.build_model()
    model.model.layers[0].self_attn.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    logprobs = LogProbs(model, "fp32", CPU)
    [reason] = choose_path(logprobs, 512, compiled=True)
    assert str(logprobs.path) == "packed, compiled norms and MLPs" and "packed, compiled path fails" in reason


def test_a_micro_batch_reads_nothing_back_from_the_device(graphs, monkeypatch):
    """Tensors on the meta device have no values, so any host sync raises."""
    meta = torch.device("meta")
    logprobs = LogProbs(tiny.build_model(head_dim=16).to(meta), "fp32", meta)
    logprobs.use(Path("flex", True, "compiled layers"))
    trained, scored = random_forest(1)
    monkeypatch.setitem(head.BLOCK_LOGITS, "meta", 1 << 20)
    monkeypatch.setattr(logprobs, "autocast", lambda: torch.autocast("cpu", enabled=False))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    monkeypatch.setattr(
        "transformers.utils.generic.maybe_autocast", lambda *a, **k: torch.autocast("cpu", enabled=False)
    )
    logprobs(logprobs.passes(trained, scored, 1000), len(trained + scored)).sum().backward()
    assert logprobs.model.lm_head.weight.grad.is_meta and logprobs.model.model.embed_tokens.weight.grad.is_meta


@pytest.mark.slow
def test_code_from_the_real_compiler_is_right():
    torch.compiler.reset()
    logprobs, own = on_path(Path(), checkpointing=True)
    assert not choose_path(logprobs, 512, compiled=True) and logprobs.path.fusion == "compiled layers"
    for seed in range(2):
        check_against_plain(logprobs, own, seed)


@pytest.mark.slow
def test_flex_attentions_generated_kernel_reads_our_tiles():
    """On CPU it has no backward pass."""
    torch.compiler.reset()
    logprobs, own = on_path(Path("flex", True), "mistral", sliding_window=200, max_position_embeddings=2048)
    items = sum(random_forest(1, longest=220), [])
    expected = [plain.logp(own, each.prompt, each.completion, each.labels).item() for _, each in items]
    np.testing.assert_allclose(summed(logprobs, items, 10_000), expected, rtol=1e-5, atol=1e-4)


def _traced_only(job):
    compile = torch.compile
    torch.compile = lambda function, options=None, **how: compile(function, **{"backend": "aot_eager"} | how)
    try:
        return local.run(job)
    finally:
        torch.compile = compile


@pytest.mark.slow
def test_compiled_layers_under_ddp_and_fsdp(model, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.rated_turns(24))
    job = local.make_job(tmp_path, model=model, data=data, budget=150, checkpointing=True, samples=0)
    compiled = replace(job, config=replace(job.config, compile=True))
    calls = {
        sharded: (
            _traced_only,
            replace(compiled, fit=replace(job.fit, sharded=sharded), output=job.output / str(sharded)),
        )
        for sharded in (False, True)
    }
    expected = local.curve(local.run(job))
    for events in local.on_ranks(2, calls)[0].values():
        assert events["started"][0]["path"] == "packed, compiled"
        assert local.curve(events) == pytest.approx(expected, rel=2e-4, abs=2e-4)
