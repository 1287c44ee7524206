"""What prepare and reference scoring cache, on a real cluster."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import transformers

from raykto.orchestrator import cluster as connection
from raykto.orchestrator.inputs import Inputs
from raykto.orchestrator.job_config import parse
from raykto.orchestrator.planning import arrange, read_shapes
from raykto.orchestrator.preflight import preflight
from raykto.orchestrator.stages import prepare as preparing
from raykto.orchestrator.stages import reading, reference
from raykto.workers.errors import ReferenceMismatch
from raykto.workers.plan import load_sequences, score_keys
from tests.support import local, plain, tiny
from tests.support.cluster import wait_for


@pytest.fixture(scope="module", autouse=True)
def connected(cluster):
    with connection.connected(verbose=False):
        yield


def staged(cache, objective="kto", **options):
    """The data, prepare's figures, and the reference stage, not yet run."""
    inputs = Inputs.find(parse(objective, [], {"cache": str(cache), **options})[0])
    request, resources = inputs.request, preflight(inputs)
    readings = [
        reading.read_cached(source, inputs.cache, request.config, request.objective.needs) for source in inputs.sources
    ]
    data, figures = preparing.prepare(inputs, readings, resources)
    return data, figures, arrange(inputs, read_shapes(inputs), data, resources, [request]).reference


@pytest.fixture(scope="module")
def filled(model, triples, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "SHARD_BYTES", 1500)
        patch.setitem(reference.SHARD_TOKENS, False, 150)
        _, figures, stage = staged(cache, model=model, data=triples, reference={"replicas": 2})
        return cache, figures, stage.score()


@pytest.fixture
def cache(filled, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "SHARD_BYTES", 1500)
    return Path(shutil.copytree(filled[0], tmp_path / "cache"))


@pytest.fixture
def no_actors(monkeypatch):
    monkeypatch.setattr(preparing, "_run_pool", lambda *_: pytest.fail("tokenized again"))
    monkeypatch.setattr(reference, "scorer_pool", lambda *_: pytest.fail("scored again"))


def test_the_pools_give_what_one_process_gives(filled, model, triples, tmp_path, cluster):
    _, figures, scored = filled
    plan, own = scored.data.train, transformers.AutoModelForCausalLM.from_pretrained(model)
    assert figures["tokenized_shards"] == figures["shards"] > 2 and not figures["cached"]
    assert plan.digest() == local.prepare(tmp_path, model=model, data=triples)[1].train.digest()
    expected = [
        plain.logp(own, each.prompt, each.completion).item()
        for each in load_sequences(scored.data.store, plan.slots.ravel())
    ]
    np.testing.assert_allclose(plan.reference.ravel(), expected, atol=1e-4)
    wait_for(lambda: not cluster.processes("ScoringActor"), 5)


def test_training_settings_and_paths_are_in_no_key(cache, model, triples, tmp_path, no_actors):
    moved = {
        "model": shutil.copytree(model, tmp_path / "moved"),
        "data": shutil.copy(triples, tmp_path / "moved.jsonl"),
    }
    options = {
        "learning_rate": 0.1,
        "beta": 0.5,
        "seed": 7,
        "batch_size": 3,
        "workers": 2,
        "epochs": 3,
        "lora": {"rank": 2},
    }
    _, figures, stage = staged(cache, **{name: str(path) for name, path in moved.items()}, **options)
    assert figures["cached"] and stage.score().new_sequences == 0


def test_dpo_after_kto_scores_nothing_new(cache, model, triples, no_actors):
    _, figures, stage = staged(cache, "dpo", model=model, data=triples)
    assert figures["cached"] and stage.score().new_sequences == 0


def test_a_new_max_length_does_not_tokenize_again(cache, model, triples):
    data, figures, stage = staged(cache, model=model, data=triples, max_length=36)
    assert not figures["cached"] and figures["tokenized_shards"] == 0
    assert 0 < len(stage.missing("torch")) < len(stage.wanted)


def test_changed_data_template_or_weights_miss(cache, model, triples, tmp_path):
    (tmp_path / "rows.jsonl").write_text(Path(triples).read_text().replace("dog", "dot", 1))
    _, figures, stage = staged(cache, model=model, data=str(tmp_path / "rows.jsonl"))
    assert figures["tokenized_shards"] == 1 and len(stage.missing("torch"))
    swapped = Path(shutil.copytree(model, tmp_path / "swapped"))
    times = (swapped / "model.safetensors").stat()
    tiny.save_model(swapped, seed=5)
    os.utime(swapped / "model.safetensors", ns=(times.st_atime_ns, times.st_mtime_ns))
    _, figures, stage = staged(cache, model=str(swapped), data=triples)
    assert figures["cached"] and len(stage.missing("torch")) == len(stage.wanted)
    (swapped / "chat_template.jinja").write_text(" " + tiny.TEMPLATE)
    _, figures, _ = staged(cache, model=str(swapped), data=triples)
    assert figures["tokenized_shards"] == figures["shards"]


def test_appended_rows_rescore_no_old_completion(cache, model, triples, tmp_path):
    longer = tiny.write_rows(tmp_path / "rows.jsonl", tiny.triples(12) + tiny.triples(2, seed=9))
    data, figures, stage = staged(cache, model=model, data=longer)
    own = data.train.slots[:, 0]
    unscored = np.isin(score_keys(own), score_keys(stage.missing("torch")))
    assert figures["tokenized_shards"] <= 2 and sorted(own["answer_row"][unscored]) == [24, 25, 26, 27]


def test_max_steps_scores_only_what_it_uses(cache, model, triples):
    assert len(staged(cache, model=model, data=triples, max_steps=1, batch_size=4)[2].wanted) == 8


def test_damaged_shards_are_rebuilt(filled, cache, model, triples):
    for kind in ("records", "tokens", "truncated", "scores/*"):
        files = sorted(cache.glob(f"v1/{kind}/*.arrow"))
        content = bytearray(files[0].read_bytes())
        content[len(content) // 2] ^= 1
        files[0].write_bytes(content)
        files[1].write_bytes(b"")
    manifest = sorted(cache.glob("v1/sources/*.json"))[0]
    manifest.write_text(manifest.read_text().replace('"rows": 12', '"rows": 13'))
    data, figures, stage = staged(cache, model=model, data=triples)
    scored = stage.score()
    assert data.readings[0].rows == 12 and not figures["cached"] and 0 < scored.new_sequences < len(stage.wanted)
    np.testing.assert_allclose(scored.data.train.reference, filled[2].data.train.reference, atol=1e-4)


def test_an_engine_that_disagrees_on_the_first_shard_gives_way_to_torch(filled, cache, model, triples, monkeypatch):
    """A pool with other weights stands in for a drifting vLLM."""
    real_pool, other = reference.scorer_pool, tiny.save_model(cache / "other", seed=3)

    def pool(spec, *arguments):
        drifting = replace(spec, engine="torch", model=replace(spec.model, name=other))
        return real_pool(drifting if spec.engine == "vllm" else spec, *arguments)

    monkeypatch.setattr(reference, "scorer_pool", pool)
    monkeypatch.setattr(reference.Reference, "_engines", lambda self: ["vllm", "torch"])
    stage = staged(cache, model=model, data=triples)[2]
    scored = stage.score()
    assert scored.engine == "torch" and np.array_equal(scored.data.train.reference, filled[2].data.train.reference)
    assert not (cache / "v1/scores" / stage.identity("vllm")).exists()
    monkeypatch.setattr(reference, "scorer_pool", lambda *_: pytest.fail("tried the rejected engine again"))
    assert staged(cache, model=model, data=triples)[2].score().engine == "torch"


def test_cached_scores_of_a_separate_reference_are_checked(cache, model, triples, tmp_path, monkeypatch):
    stage = staged(cache, model=tiny.save_model(tmp_path / "policy", seed=2), data=triples, reference={"model": model})[
        2
    ]
    cached = stage._cached("torch")
    assert not np.isnan(cached).any()
    monkeypatch.setattr(stage, "_cached", lambda engine: cached + 1)
    with pytest.raises(ReferenceMismatch, match="cached reference scores differ"):
        stage.score()


def test_the_cache_command_lists_and_prunes(raykto, cache):
    assert all(kind in raykto("cache", "--cache", cache)[1] for kind in ("tokens", "truncated", "scores/"))
    for file in cache.glob("v1/tokens/*"):
        os.utime(file, (0, 0))
    listing = raykto("cache", "prune", "--cache", cache)[1]
    assert "tokens" not in listing.split("v1")[1] and "truncated" in listing
    assert all(json.loads(file.read_text()) for file in cache.glob("v1/truncated/*.json"))
    assert "is empty" in raykto("cache", "prune", "--older_than", 0, "--cache", cache)[1]
