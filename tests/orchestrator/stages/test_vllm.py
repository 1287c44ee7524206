"""A real vLLM engine in the Ray pool. These never skip: without vLLM they fail."""

import json
import os
import subprocess

import numpy as np
import psutil
import pytest
from packaging.version import Version

from raykto.orchestrator.data.cache import Cache
from raykto.workers.model.loading.spec import ModelSpec
from raykto.workers.plan import score_keys
from raykto.workers.records import IGNORED, Sequence
from raykto.workers.reference.scorer import ScorerSpec, disagreement, load_scorer
from tests.support import local, plain, tiny
from tests.support.cluster import RAYKTO, VLLM_ON_CPU, alive, family, flags, wait_for

pytestmark = pytest.mark.vllm
MAX_LENGTH = 32


def cached_scores(cache):
    [identity] = (cache.root / "scores").list()
    return {
        row["key"]: row["logp"] for entry in cache.everything(f"scores/{identity}") for row in entry.table().to_pylist()
    }


@pytest.mark.parametrize("adapter", [False, True])
def test_vllm_agrees_with_torch_and_is_gone_before_training(feedback, tmp_path, adapter):
    model = tiny.save_model(
        tmp_path / "model",
        hidden_size=128,
        num_attention_heads=2,
        max_position_embeddings=MAX_LENGTH + 1,
        initializer_range=0.08,
    )
    if adapter:
        local.run(tuned := local.make_job(tmp_path, model=model, data=feedback, lora={"rank": 2}, learning_rate=0.02))
        model = (tuned.output / "model").path
    expected = local.make_job(tmp_path, model=model, data=feedback).train
    assert (expected.slots["prompt_length"] + expected.slots["length"]).max() == MAX_LENGTH
    options = flags(model=model, data=feedback, output=tmp_path / "out", cache=tmp_path / "cache", max_steps=40)
    job = psutil.Popen(
        [*RAYKTO, "kto", *options, "--reference.engine", "vllm"], env=os.environ | VLLM_ON_CPU, stderr=subprocess.PIPE
    )
    engines = set()

    def training():
        engines.update(each for each in family(job) if alive(each) and "VLLM" in each.name())
        return (tmp_path / "out/metrics.jsonl").exists() or job.poll() is not None

    wait_for(training, 600, every=0.2)
    left = [each for each in engines if alive(each)]
    errors = job.communicate(timeout=300)[1].decode()
    assert job.returncode == 0, errors
    assert engines and not left
    assert json.loads((tmp_path / "out/result.json").read_text())["stages"]["reference"]["engine"] == "vllm"
    keys = (key.ljust(16, b"\0") for key in score_keys(expected.slots).ravel())
    assert cached_scores(Cache.at(str(tmp_path / "cache"))) == pytest.approx(
        dict(zip(keys, expected.reference.ravel(), strict=True)), abs=1e-3
    )


def test_no_cache_hit_reaches_a_scored_token(tmp_path, monkeypatch, request):
    """Each sequence lies inside one that was scored before, with its boundary on, before or after a block's edge."""
    import vllm

    for name, value in VLLM_ON_CPU.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "max_position_embeddings": 1024, "initializer_range": 0.08}
    own, tokens = tiny.build_model(**sizes).eval(), np.random.RandomState(0).randint(4, 300, 900).astype(np.int32)
    spans = (700, 900), (300, 600), (128, 400), (129, 400), (130, 400), (256, 257), (1, 300)
    sequences = [Sequence(tokens[:start], tokens[start:end]) for start, end in spans]
    sequences.append(Sequence(tokens[:200], tokens[200:300], np.where(tokens[200:300] % 2, tokens[200:300], IGNORED)))
    scorer = load_scorer(ScorerSpec("vllm", ModelSpec(tiny.save_model(tmp_path, **sizes)), "fp32", 1000))
    request.addfinalizer(scorer._engine.llm_engine.engine_core.shutdown)
    expected = np.array([plain.logp(own, each.prompt, each.completion, each.labels).item() for each in sequences])
    for _ in range(2):
        assert not disagreement(scorer.score(sequences), expected, np.full(len(expected), 10), "fp32")
    hits = [output.num_cached_tokens for output in scorer.outputs(sequences)]
    assert all(hit < len(each.prompt) for hit, each in zip(hits, sequences, strict=True))
    assert (hits[0] >= 512) == (Version(vllm.__version__) >= Version("0.36"))
