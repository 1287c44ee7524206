import json
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from raykto.workers.errors import NonFinite, ReferenceMismatch, RunError, UsageError
from raykto.workers.plan import load_sequences
from raykto.workers.training.batches import Batches
from raykto.workers.training.loop import make_optimizer, train
from raykto.workers.training.metrics import auc
from raykto.workers.training.policy import Policy
from tests.support import local, plain, tiny


def weights(job, name="model"):
    return load_file(next(Path((job.output / name).path).glob("*.safetensors")))


def assert_identical(first, second):
    assert first.keys() == second.keys()
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("budget", [4096, 60])
@pytest.mark.parametrize("rows", [tiny.feedback(20, desirable=0.85), tiny.rated_turns(20)])
def test_several_steps_equal_a_plain_implementation(model, tmp_path, budget, rows):
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    options = {"desirable_weight": 1.0, "undesirable_weight": 0.4, "lr_schedule": "cosine", "warmup_steps": 1}
    job = local.make_job(tmp_path, model=model, data=data, budget=budget, epochs=2, weight_decay=0.1, **options)
    policy, batches = Policy(job), Batches(len(job.train), job.config)
    own, reference = (transformers.AutoModelForCausalLM.from_pretrained(model) for _ in range(2))
    groups = [
        {"params": [p for p in own.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    theirs, ours, z0s = torch.optim.AdamW(groups, lr=1e-3), make_optimizer(policy, job), []
    schedule = transformers.get_scheduler("cosine", theirs, 1, batches.steps)

    def plain_step(*_):
        examples = batches[len(z0s) + 1]
        pairs = (load_sequences(job.store, job.train.slots[example]) for example in examples)
        rows = [
            (y.prompt, y.completion, z.completion, up)
            for (y, z), up in zip(pairs, job.train.desirable[examples], strict=True)
        ]
        loss, z0 = plain.kto_loss(own, reference, rows, 0.1, 1.0, 0.4)
        loss.backward()
        z0s.append((loss.item(), z0, torch.nn.utils.clip_grad_norm_(own.parameters(), 1.0).item()))
        plain.assert_same_gradients(policy.logprobs.model, own)
        theirs.step(), schedule.step(), theirs.zero_grad()

    ours.register_step_pre_hook(plain_step)
    found = [(step["loss"], step["kl"], step["grad_norm"]) for step in train(policy, ours, job)]
    np.testing.assert_allclose(found, z0s, rtol=1e-4, atol=1e-4)
    assert len(found) == 6 and sum(z0 > 0.1 for _, z0, _ in z0s) >= 3


def variants(model, feedback, triples, folder):
    one_label = tiny.write_rows(folder / "one.jsonl", tiny.feedback(9, desirable=1))
    three = tiny.write_rows(folder / "three.jsonl", [tiny.feedback(1, seed)[0] for seed in range(3)])
    turns = tiny.write_rows(folder / "turns.jsonl", tiny.rated_turns(40, systems=2))
    hybrid = tiny.save_model(folder / "lfm2", "lfm2", layer_types=["conv", "full_attention"])
    experts = tiny.save_model(folder / "mixtral", "mixtral", num_local_experts=4, router_aux_loss_coef=0.1)
    tied = tiny.save_model(folder / "tied", tie_word_embeddings=True)
    base = {"model": model, "data": feedback, "max_steps": 4}
    return {
        "kto": base | {"eval_fraction": 0.3, "eval_every": 2, "model": tied},
        "conversations": base | {"data": turns, "eval_fraction": 0.2, "eval_every": 2},
        "every turn": base | {"data": turns, "objective": "sft", "loss_on": "assistant_turns"},
        "one label": base | {"data": one_label},
        "batch 1 per worker": base | {"batch_size": 2},
        "fewer rows than workers": base | {"data": three, "batch_size": 2},
        "apo": base | {"loss_type": "apo_zero_unpaired", "sft_weight": 0.3, "batch_size": 5},
        "lora": base | {"lora": {"rank": 4}},
        "unshared": base | {"model": hybrid},
        "experts": base | {"model": experts},
        **{name: base | {"objective": name, "data": triples, "batch_size": 5} for name in ("dpo", "tpo", "sft")},
    }


ARRANGEMENTS = {
    "ddp": {},
    "ddp, small micro-batches, checkpointing": {"budget": 30, "checkpointing": True},
    "fsdp, uneven micro-batches, checkpointing": {"budget": 60, "checkpointing": True, "sharded": True},
}
VARIANTS = [
    "kto",
    "conversations",
    "every turn",
    "one label",
    "batch 1 per worker",
    "fewer rows than workers",
    "apo",
    "lora",
    "unshared",
    "experts",
    "dpo",
    "tpo",
    "sft",
]


def arranged(job, name, **fit):
    return replace(job, fit=replace(job.fit, **fit), output=job.output / name.replace(" ", "-"))


def local_share(job):
    policy = Policy(job)
    parameters = [parameter for _, parameter in policy.trainable()]
    return sum(getattr(p, "to_local", lambda p=p: p)().numel() for p in parameters) / sum(p.numel() for p in parameters)


@pytest.fixture(scope="module")
def runs(model, feedback, triples, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    jobs = {
        name: local.make_job(folder, **options) for name, options in variants(model, feedback, triples, folder).items()
    }
    calls = {
        (name, how): (local.run, arranged(job, how, **fit))
        for name, job in jobs.items()
        for how, fit in ARRANGEMENTS.items()
    }
    for how, fit in (("ddp", {}), ("fsdp", {"sharded": True})):
        calls["share", how] = local_share, arranged(jobs["kto"], how, **fit)
        calls["whole", how] = local.run, arranged(jobs["kto"], f"whole {how}", **fit)
        calls["stopped", how] = local.run, arranged(jobs["kto"], f"broken {how}", **fit), 3
        calls["resumed", how] = local.run, arranged(jobs["kto"], f"broken {how}", **fit)
        calls["handed on", how] = local.run, arranged(jobs["kto"], f"handed on {how}", **fit), 1
    local.run(arranged(jobs["kto"], "from one"), stop_after=1)
    calls["from one", "fsdp"] = local.run, arranged(jobs["kto"], "from one", sharded=True)
    return jobs, {name: local.run(job) for name, job in jobs.items()}, local.on_ranks(2, calls)[0]


@pytest.mark.parametrize("how", ["one example per micro-batch", *ARRANGEMENTS])
@pytest.mark.parametrize("name", VARIANTS)
def test_the_curve_does_not_depend_on_the_hardware(runs, name, how):
    jobs, alone, on_two = runs
    events = on_two[name, how] if how in ARRANGEMENTS else local.run(arranged(jobs[name], how, budget=1))
    assert len(events["step"]) == 4
    assert local.curve(events) == pytest.approx(local.curve(alone[name]), rel=2e-4, abs=2e-4)
    for found, expected in zip(events["evaluation"], alone[name]["evaluation"], strict=True):
        assert found == pytest.approx(expected, rel=2e-4, abs=2e-4)
    torch.testing.assert_close(weights(arranged(jobs[name], how)), weights(jobs[name]), rtol=0, atol=3e-4)


def test_a_metric_with_no_rows_is_left_out(runs):
    step = runs[1]["one label"]["step"][-1]
    assert "rewards/desirable" in step and not {"rewards/undesirable", "rewards/margin"} & step.keys()


def test_fsdp_really_shards(runs):
    assert runs[2]["share", "ddp"] == 1 and runs[2]["share", "fsdp"] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_resuming_is_bit_identical(runs, how):
    job, on_two = runs[0]["kto"], runs[2]
    assert [step["step"] for step in on_two["resumed", how]["step"]] == [4]
    assert_identical(weights(arranged(job, f"broken {how}")), weights(arranged(job, f"whole {how}")))


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_resuming_on_another_number_of_workers(runs, how):
    jobs, alone, on_two = runs
    expected = local.curve({"step": alone["kto"]["step"][1:]})
    assert local.curve(local.run(arranged(jobs["kto"], f"handed on {how}"))) == pytest.approx(
        expected, rel=2e-4, abs=2e-4
    )
    assert local.curve(on_two["from one", "fsdp"]) == pytest.approx(expected, rel=2e-4, abs=2e-4)


def test_three_rows_on_four_workers(model, tmp_path):
    data = tiny.write_rows(tmp_path / "three.jsonl", [tiny.feedback(1, seed)[0] for seed in range(3)])
    job = local.make_job(tmp_path, model=model, data=data, max_steps=3)
    broken = arranged(job, "broken")
    calls = {
        "whole": (local.run, arranged(job, "whole")),
        "stopped": (local.run, broken, 2),
        "resumed": (local.run, broken),
    }
    assert local.curve(local.on_ranks(4, calls)[0]["whole"]) == pytest.approx(local.curve(local.run(job)), abs=2e-4)
    assert_identical(weights(broken), weights(arranged(job, "whole")))


def test_a_damaged_checkpoint_is_passed_over_and_the_budget_is_kept(model, feedback, tmp_path):
    job = local.make_job(tmp_path, model=model, data=feedback, epochs=2, checkpoint_every=1, budget=50)
    broken = arranged(job, "broken")
    local.run(job), local.run(broken, stop_after=4)
    assert list((broken.output / "checkpoints").list()) == ["step-00000003", "step-00000004"]
    newest = Path(broken.output.path, "checkpoints/step-00000004/worker-0-0.safetensors")
    newest.write_bytes(newest.read_bytes()[:-4] + b"flip")
    events = local.run(replace(broken, fit=replace(broken.fit, budget=4096)))
    assert [step["step"] for step in events["step"]] == [4, 5, 6] and len(events["started"][0]["steps"]) == 3
    assert_identical(weights(broken), weights(job))


def test_a_checkpoint_of_other_scores_or_a_newer_format_is_refused(model, feedback, tmp_path):
    job = local.make_job(tmp_path, model=model, data=feedback, checkpoint_every=0, checkpoint_minutes=1e-9)
    assert len(local.run(job, stop_after=2)["checkpoint"]) == 2
    with pytest.raises(UsageError, match="other reference scores"):
        local.run(replace(job, scores_identity="other"))
    manifest = Path(job.output.path, "checkpoints/step-00000002/checkpoint.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(UsageError, match="newer raykto"):
        local.run(job)


def test_a_checkpoint_past_the_end_of_new_batches_is_evaluated_and_saved(model, feedback, tmp_path):
    job = local.make_job(tmp_path, model=model, data=feedback, eval_data=feedback, batch_size=4)
    local.run(job, stop_after=4)
    fewer = replace(job.train, slots=job.train.slots[:8], desirable=job.train.desirable[:8])
    events = local.run(replace(job, train=fewer))
    assert events["started"][0]["has_new_batches"] and not events["step"]
    assert [each["step"] for each in events["evaluation"]] == [4] and weights(job)


def test_an_export_that_fails_loses_no_training(model, feedback, tmp_path):
    job = local.make_job(tmp_path, model=model, data=feedback)
    broken = arranged(job, "broken")
    local.run(job)
    with mock.patch("raykto.workers.training.session.export", side_effect=OSError), pytest.raises(OSError):
        local.run(broken)
    longer = replace(broken, config=replace(job.config, epochs=2))  # as if its data now made more batches
    assert not local.run(longer)["step"]
    assert_identical(weights(broken), weights(job))


def test_saving_again_from_a_damaged_checkpoint_trains_nothing(model, feedback, tmp_path):
    job = local.make_job(tmp_path, model=model, data=feedback, checkpoint_every=1)
    local.run(job)
    Path(job.output.path, "checkpoints/step-00000003/worker-0-0.safetensors").write_bytes(b"damaged")
    with pytest.raises(RunError, match="is damaged"):
        local.run(replace(job, only_saves=3))


@pytest.mark.parametrize("column", [0, 1])
def test_corrupted_scores_fail_before_the_first_update(model, feedback, tmp_path, column):
    job = local.make_job(tmp_path, model=model, data=feedback)
    job.train.reference[Batches(len(job.train), job.config)[1][3], column] += 0.05
    with pytest.raises(ReferenceMismatch, match="0.05 nats"):
        local.run(job)


def test_a_non_finite_loss_stops_before_the_update_and_names_the_row(model, feedback, tmp_path):
    job = local.make_job(tmp_path, model=model, data=feedback)
    example = Batches(len(job.train), job.config)[2][5]
    job.train.reference[example, 0] = np.nan
    policy = Policy(job)
    with pytest.raises(NonFinite) as caught:
        list(train(policy, make_optimizer(policy, job), job))
    assert (caught.value.step, caught.value.rows) == (2, [job.train.slots["answer_row"][example, 0]])
    assert all(parameter.isfinite().all() for parameter in policy.logprobs.parameters())


def test_evaluation_improves_and_early_stopping_keeps_the_best(model, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.feedback(120))
    options = {"eval_fraction": 0.25, "eval_every": 2, "early_stopping": 2, "learning_rate": 3e-3}
    job = local.make_job(tmp_path, model=model, data=data, epochs=10, lr_schedule="constant", **options)
    events = local.run(job)
    areas = [each["eval/auc"] for each in events["evaluation"]]
    best = max(range(len(areas)), key=lambda at: (areas[at], -events["evaluation"][at]["eval/loss"]))
    assert areas[0] == events["evaluation"][0]["eval/accuracy"] == 0.5 and areas[best] > 0.8 and best == len(areas) - 3
    until_best = arranged(replace(job, config=replace(job.config, max_steps=2 * best)), "until best")
    local.run(until_best)
    assert_identical(weights(job, "best_model"), weights(until_best))


def test_auc_counts_pairs():
    rng = np.random.RandomState(0)
    rewards, desirable = rng.randint(0, 6, 40).astype(float), rng.rand(40) < 0.3
    pairs = [(up > down) + (up == down) / 2 for up in rewards[desirable] for down in rewards[~desirable]]
    assert auc(rewards, desirable) == pytest.approx(np.mean(pairs))
    assert auc(rewards, np.ones(40, bool)) is None


def test_workers_train_without_ray_mlflow_or_datasets(model, feedback, tmp_path):
    (tmp_path / "job").write_bytes(pickle.dumps(local.make_job(tmp_path, model=model, data=feedback, max_steps=2)))
    script = """
import importlib, pickle, pkgutil, sys
sys.modules.update(dict.fromkeys(["ray", "mlflow", "datasets", "jsonargparse", "pandas", "raykto.orchestrator"]))
import raykto.workers
for module in pkgutil.walk_packages(raykto.workers.__path__, "raykto.workers."):
    importlib.import_module(module.name)
from raykto.workers.training.session import Session
Session(pickle.load(open(sys.argv[1], "rb")), lambda event: bool(print(type(event).__name__))).run()
"""
    output = subprocess.run([sys.executable, "-c", script, tmp_path / "job"], capture_output=True, text=True)
    assert output.stdout.split() == ["Started", "Stepped", "Stepped", "Checkpointed", "Finished"], output.stderr
