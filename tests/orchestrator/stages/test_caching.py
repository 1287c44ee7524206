"""What prepare and reference scoring cache, on a real cluster."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import transformers

from raykto.orchestrator.cli.options import parse
from raykto.orchestrator.cluster import connection
from raykto.orchestrator.data import parts
from raykto.orchestrator.data.reading import Reader
from raykto.orchestrator.data.scores import ScoreTable
from raykto.orchestrator.planning.inputs import Inputs
from raykto.orchestrator.planning.job_plan import plan_job, read_shapes
from raykto.orchestrator.planning.preflight import preflight
from raykto.orchestrator.planning.scoring import ScoringPlan
from raykto.orchestrator.stages import prepare as preparing
from raykto.orchestrator.stages import score as scoring
from raykto.orchestrator.stages.read import read
from raykto.workers.errors import ReferenceMismatch, UsageError
from raykto.workers.plan import load_sequences, score_keys
from tests.support import local, plain, tiny
from tests.support.cluster import wait_for


@pytest.fixture(scope="module", autouse=True)
def connected(cluster):
    with connection.connected(verbose=False):
        yield


class Stage:
    """The score stage of a job, not yet run."""

    def __init__(self, plan):
        self.plan, self.scoring = plan, scoring.Scoring(plan.scoring, plan.data, plan.inputs.cache)
        self.wanted = self.scoring.cached(plan.sequences_to_score()).slots

    def missing(self):
        return self.scoring.cached(self.wanted).missing(self.wanted)

    def score(self, **options):
        return self.scoring.score(self.wanted, **options)


def staged(cache, objective="kto", **options):
    """The data, prepare's value, and the score stage."""
    inputs = Inputs.find(parse(objective, [], {"cache": str(cache), **options})[0])
    resources = preflight(inputs)
    prepared = preparing.prepare(inputs, read(inputs), resources)
    return prepared.data, prepared, Stage(plan_job(inputs, read_shapes(inputs), prepared.data, resources))


def reference_of(data, scores):
    return scores.table.summed(data.train.slots)


@pytest.fixture(scope="module")
def filled(model, triples, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "PART_BYTES", 1500)
        patch.setitem(scoring.SHARD_TOKENS, False, 150)
        _, figures, stage = staged(cache, model=model, data=triples, reference={"replicas": 2})
        return cache, figures, stage.score()


@pytest.fixture
def cache(filled, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 1500)
    return Path(shutil.copytree(filled[0], tmp_path / "cache"))


@pytest.fixture
def no_actors(monkeypatch):
    monkeypatch.setattr(preparing, "map_on_cpus", lambda *_: pytest.fail("tokenized again"))
    monkeypatch.setattr(scoring, "scorer_pool", lambda *_: pytest.fail("scored again"))


def test_the_pools_give_what_one_process_gives(filled, model, triples, tmp_path, cluster):
    _, figures, scored = filled
    plan, own = figures.data.train, transformers.AutoModelForCausalLM.from_pretrained(model)
    assert figures.tokenized_shards == figures.shards > 2 and not figures.cached
    assert plan.digest() == local.prepare(tmp_path, model=model, data=triples)[1].train.digest()
    expected = [
        plain.logp(own, each.prompt, each.completion).item()
        for each in load_sequences(figures.data.store, plan.slots.ravel())
    ]
    np.testing.assert_allclose(reference_of(figures.data, scored).ravel(), expected, atol=1e-4)
    wait_for(lambda: not cluster.processes("ScoringActor"), 5)


def test_scores_per_token_are_the_models_own_and_cached(cache, model, triples, monkeypatch):
    data, _, stage = staged(cache, model=model, data=triples)
    own, slots = transformers.AutoModelForCausalLM.from_pretrained(model), data.train.slots[:, 1]
    found = stage.score(per_token=True).table.per_token(slots)
    for logps, sequence in zip(found, load_sequences(data.store, slots), strict=True):
        ends = range(1, len(sequence.completion) + 1)
        expected = [plain.logp(own, sequence.prompt, sequence.completion[:end]).item() for end in ends]
        np.testing.assert_allclose(np.cumsum(logps), expected, atol=1e-4)
    monkeypatch.setattr(scoring, "scorer_pool", lambda *_: pytest.fail("scored again"))
    assert np.array_equal(stage.score(per_token=True).table.per_token(slots)[3], found[3])


def test_actors_read_what_they_see_and_the_driver_the_rest(cache, model, tmp_path, monkeypatch):
    rows = tiny.triples(36, seed=4)
    files = [tiny.write_rows(tmp_path / f"{at}.jsonl", rows[at::2]) for at in range(2)]
    (tmp_path / "2.json").write_text(json.dumps(tiny.triples(12, seed=5)))
    files.append(str(tmp_path / "2.json"))
    expected = local.prepare(tmp_path, model=model, data=files)[1]
    on_driver, read_here, check_start = [], preparing.read_here, Reader.check_start

    def then_differ(self, source):
        """As a node would find it that has another file at this path."""
        check_start(self, source)
        if source.name == files[1]:
            os.utime(source.name, (0, 0))

    monkeypatch.setattr(Reader, "check_start", then_differ)
    monkeypatch.setattr(
        preparing, "read_here", lambda source, *a: on_driver.append(source.name) or read_here(source, *a)
    )
    data, figures, _ = staged(cache, model=model, data=files)
    assert on_driver == files[1:2] and figures.tokenized_shards == figures.shards > 6
    assert data.train.digest() == expected.train.digest() and np.array_equal(data.index["line"], expected.index["line"])


def test_the_first_broken_row_of_a_late_part_is_named(cache, model, tmp_path):
    rows = [row | ({"label": "meh"} if at in (230, 231, 250) else {}) for at, row in enumerate(tiny.feedback(260))]
    with pytest.raises(UsageError, match="rows.jsonl, line 231: the label"):
        staged(cache, model=model, data=tiny.write_rows(tmp_path / "rows.jsonl", rows))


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
    assert figures.cached and stage.score().new_sequences == 0


def test_dpo_after_kto_scores_nothing_new(cache, model, triples):
    _, figures, stage = staged(cache, "dpo", model=model, data=triples)
    assert figures.cached and stage.score().new_sequences == 0


def test_a_new_max_length_does_not_tokenize_again(cache, model, triples):
    data, figures, stage = staged(cache, model=model, data=triples, max_length=36)
    assert not figures.cached and figures.tokenized_shards == 0
    assert 0 < len(stage.missing()) < len(stage.wanted)


def test_changed_data_template_or_weights_miss(cache, model, triples, tmp_path):
    (tmp_path / "rows.jsonl").write_text(Path(triples).read_text().replace("dog", "dot", 1))
    _, figures, stage = staged(cache, model=model, data=str(tmp_path / "rows.jsonl"))
    assert figures.tokenized_shards == 1 and len(stage.missing())
    swapped = Path(shutil.copytree(model, tmp_path / "swapped"))
    times = (swapped / "model.safetensors").stat()
    tiny.save_model(swapped, seed=5)
    os.utime(swapped / "model.safetensors", ns=(times.st_atime_ns, times.st_mtime_ns))
    _, figures, stage = staged(cache, model=str(swapped), data=triples)
    assert figures.cached and len(stage.missing()) == len(stage.wanted)
    (swapped / "chat_template.jinja").write_text(" " + tiny.TEMPLATE)
    _, figures, _ = staged(cache, model=str(swapped), data=triples)
    assert figures.tokenized_shards == figures.shards


def test_appended_rows_rescore_no_old_completion(cache, model, triples, tmp_path):
    longer = tiny.write_rows(tmp_path / "rows.jsonl", tiny.triples(12) + tiny.triples(2, seed=9))
    data, figures, stage = staged(cache, model=model, data=longer)
    own = data.train.slots[:, 0]
    unscored = np.isin(score_keys(own), score_keys(stage.missing()))
    assert figures.tokenized_shards <= 2 and sorted(own["answer_row"][unscored]) == [24, 25, 26, 27]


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
    assert data.readings[0].rows == 12 and not figures.cached and 0 < scored.new_sequences < len(stage.wanted)
    np.testing.assert_allclose(reference_of(filled[1].data, scored), reference_of(filled[1].data, filled[2]), atol=1e-4)


def test_an_engine_that_disagrees_on_the_first_shard_gives_way_to_torch(filled, cache, model, triples, monkeypatch):
    """A pool with other weights stands in for a drifting vLLM."""
    real_pool, other = scoring.scorer_pool, tiny.save_model(cache / "other", seed=3)

    def pool(work, *arguments):
        if work._spec.engine == "vllm":
            work._spec = replace(work._spec, engine="torch", model=replace(work._spec.model, name=other))
        return real_pool(work, *arguments)

    monkeypatch.setattr(scoring, "scorer_pool", pool)
    monkeypatch.setattr(ScoringPlan, "engines", lambda self: ["vllm", "torch"])
    stage = staged(cache, model=model, data=triples)[2]
    scored = stage.score()
    assert scored.engine == "torch" and np.array_equal(
        reference_of(filled[1].data, scored), reference_of(filled[1].data, filled[2])
    )
    assert not (cache / "v1/scores" / stage.plan.scoring.identity("vllm")).exists()
    monkeypatch.setattr(scoring, "scorer_pool", lambda *_: pytest.fail("tried the rejected engine again"))
    assert staged(cache, model=model, data=triples)[2].score().engine == "torch"


def test_cached_scores_of_a_separate_reference_are_checked(cache, model, triples, tmp_path, monkeypatch):
    stage = staged(cache, model=tiny.save_model(tmp_path / "policy", seed=2), data=triples, reference={"model": model})[
        2
    ]
    assert not len(stage.missing())
    summed = ScoreTable.summed
    monkeypatch.setattr(ScoreTable, "summed", lambda self, slots: summed(self, slots) + 1)
    with pytest.raises(ReferenceMismatch, match="cached reference scores differ"):
        stage.score(check_cached=True)


def test_the_cache_command_lists_and_prunes(raykto, cache):
    assert all(kind in raykto("cache", "--cache", cache)[1] for kind in ("tokens", "truncated", "scores/"))
    for file in cache.glob("v1/tokens/*"):
        os.utime(file, (0, 0))
    listing = raykto("cache", "prune", "--cache", cache)[1]
    assert "tokens" not in listing.split("v1")[1] and "truncated" in listing
    assert all(json.loads(file.read_text()) for file in cache.glob("v1/truncated/*.json"))
    assert "is empty" in raykto("cache", "prune", "--older_than", 0, "--cache", cache)[1]
