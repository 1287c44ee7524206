"""A real vLLM engine in the Ray pool. These never skip: without vLLM they fail."""

import json
import os
import subprocess

import psutil
import pytest

from raykto.orchestrator.cache import Cache
from raykto.workers.plan import score_keys
from tests.support import local, tiny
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
