"""The real kernels. `make test-gpu` runs these; elsewhere they are skipped."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from raykto.workers.model.comparison import choose_path
from raykto.workers.model.path import Path
from raykto.workers.plan import load_sequences
from raykto.workers.reference.scorer import ScorerSpec, disagreement, load_scorer
from tests.support import local, tiny
from tests.support.forests import ATTENTIONS, check_against_plain, on_path, random_forest

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda")
LONG = {"max_position_embeddings": 4096}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("kernel", ["flex", "blockwise"])
@pytest.mark.parametrize("family", ATTENTIONS)
def test_random_forests_equal_whole_sequences(family, kernel):
    logprobs, own = on_path(Path(kernel, True), family, device=CUDA, **LONG)
    for seed, longest in enumerate([20, 220]):
        check_against_plain(logprobs, own, seed, longest, budget=300)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_compiled_layers_are_right_and_compile_once(checkpointing):
    logprobs, own = on_path(Path(), checkpointing=checkpointing, device=CUDA, **LONG)
    assert not choose_path(logprobs, 4095) and logprobs.path == Path("flex", True, "compiled layers")
    with torch.compiler.set_stance("fail_on_recompile"):
        for seed, longest in enumerate([3, 20, 120, 220]):
            check_against_plain(logprobs, own, seed, longest, budget=300)


@pytest.mark.parametrize("family", ATTENTIONS)
def test_a_bf16_micro_batch_takes_the_fastest_path_and_never_waits_for_the_device(family):
    logprobs, _ = on_path(Path(), family, precision="bf16", device=CUDA, **LONG)
    assert not choose_path(logprobs, 4095)
    trained, scored = random_forest(1, 220)
    torch.cuda.set_sync_debug_mode("error")
    try:
        logprobs(logprobs.passes(trained, scored, 300), len(trained + scored)).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_scoring_and_training_follow_the_cpus_curve(tmp_path):
    model = tiny.save_model(tmp_path / "model", head_dim=16)
    job = local.make_job(tmp_path, model=model, data=tiny.write_rows(tmp_path / "rows.jsonl", tiny.rated_turns(24)))
    slots = job.train.slots.ravel()
    scores = load_scorer(ScorerSpec("torch", job.model, "bf16", 511, gpus=1)).score(load_sequences(job.store, slots))
    assert not disagreement(scores, job.train.reference.ravel(), slots["scored"], "bf16")
    on_gpu = replace(job, gpu=True, output=job.output / "gpu")
    [[events]] = (ranks.values() for ranks in local.on_ranks(1, {"run": (local.run, on_gpu)}))
    assert events["started"][0]["path"] == "packed, FlexAttention, compiled"
    np.testing.assert_allclose(local.curve(events), local.curve(local.run(job)), rtol=1e-3, atol=1e-3)
