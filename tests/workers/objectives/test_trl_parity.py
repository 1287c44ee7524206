"""Loss and gradients against TRL's trainers, each of which tokenizes and truncates the rows itself."""

import importlib
import os
import subprocess
import sys

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

from raykto.workers.plan import load_sequences
from raykto.workers.training.policy import Policy
from raykto.workers.training.step import Step, as_scores
from tests.support import local, plain, tiny

MAX_LENGTH = 40  # cuts some rows


@pytest.fixture(scope="module")
def reference(model, tmp_path_factory):
    """Near the policy, and worse at every answer, so that z0 is above 0."""
    folder, near = tmp_path_factory.mktemp("reference"), transformers.AutoModelForCausalLM.from_pretrained(model)
    torch.manual_seed(1)
    with torch.no_grad():
        near.lm_head.weight.mul_(1.2).add_(0.03 * torch.randn_like(near.lm_head.weight))
    near.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def ours(tmp_path, objective, model, rows, **options):
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    job = local.make_job(tmp_path, objective, model=model, data=data, max_length=MAX_LENGTH, budget=70, **options)
    policy, examples = Policy(job), np.arange(len(job.train))
    scores = as_scores(job.train, examples, Step(policy, job, job.train, examples).backward()[0])
    return job, policy.logprobs.model, scores


def trainer_for(module, name, tmp_path, model, rows, reference=None, **settings):
    common = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = getattr(module, f"{name}Config")(str(tmp_path / "trl"), max_length=MAX_LENGTH, **common, **settings)
    load = transformers.AutoModelForCausalLM.from_pretrained
    return getattr(module, f"{name}Trainer")(
        model=load(model),
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
        **({"ref_model": load(reference)} if reference else {}),
    )


def compare(job, model, scores, trainer, rows=None):
    trainer.model.train()
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(rows or list(trainer.train_dataset)))
    loss.backward()
    assert job.objective.loss(scores).item() == pytest.approx(loss.item(), rel=1e-4, abs=1e-5)
    plain.assert_same_gradients(model, trainer.model)


@pytest.mark.parametrize("loss_type", ["kto", "apo_zero_unpaired"])
def test_kto(model, reference, tmp_path, loss_type):
    rows, settings = (
        tiny.feedback(16),
        {"loss_type": loss_type, "beta": 0.2, "desirable_weight": 1.3, "undesirable_weight": 0.7},
    )
    job, policy, scores = ours(tmp_path, "kto", model, rows, reference={"model": reference}, **settings)
    trainer = trainer_for(trl, "KTO", tmp_path, model, rows, reference, **settings)
    theirs = {(*row["prompt_ids"], *row["completion_ids"])[:MAX_LENGTH]: row for row in trainer.train_dataset}
    own = load_sequences(job.store, job.train.slots[:, 0])
    by_row = {
        row: theirs[*each.prompt, *each.completion]
        for row, each in zip(job.train.slots["answer_row"][:, 0], own, strict=True)
    }
    assert len(by_row) == len(theirs) and any(len(each) == MAX_LENGTH for each in own)
    batch = list(by_row.values())
    if loss_type == "kto":
        partners = (by_row[row]["completion_ids"] for row in job.train.slots["answer_row"][:, 1])
        batch = [row | {"KL_completion_ids": ids} for row, ids in zip(batch, partners, strict=True)]
        assert job.objective.metrics(scores)["kl"] > 0.5
    compare(job, policy, scores, trainer, batch)


@pytest.mark.parametrize("loss_type", ["sigmoid", "hinge", "ipo", "robust", "apo_zero", "apo_down", "sigmoid_norm"])
def test_dpo(model, reference, tmp_path, loss_type):
    rows = [{name: row[name] for name in ("prompt", "chosen", "rejected")} for row in tiny.triples(7)]
    settings = {"beta": 0.3, "label_smoothing": 0.2 * (loss_type == "robust")}
    sft = 0.5 * (loss_type == "hinge")
    result = ours(
        tmp_path, "dpo", model, rows, reference={"model": reference}, loss_type=loss_type, sft_weight=sft, **settings
    )
    mixed = {"loss_type": [loss_type, "sft"], "loss_weights": [1.0, sft]}
    compare(*result, trainer_for(trl, "DPO", tmp_path, model, rows, reference, **mixed, **settings))


@pytest.mark.parametrize("mode", ["keep_start", "keep_end"])
@pytest.mark.parametrize("form", ["completion", "text", "tokens"])
def test_sft(model, tmp_path, form, mode):
    rows = [{name: row[name] for name in ("prompt", "completion")} for row in tiny.feedback(9)]
    if form == "text":
        rows = [{"text": 3 * (row["prompt"][0]["content"] + " ")} for row in rows]
    elif form == "tokens":
        ids = [np.random.RandomState(at).randint(4, 300, 10 + 9 * at).tolist() for at in range(7)]
        rows = [{"input_ids": each, "labels": [token if token % 3 else -100 for token in each]} for each in ids]
    result = ours(tmp_path, "sft", model, rows, truncation_mode=mode)
    compare(*result, trainer_for(trl, "SFT", tmp_path, model, rows, truncation_mode=mode))


TPO_LOSSES = [("sigmoid", 0.1), ("hinge", 0.0), ("ipo", 0.0), ("tpo-l", 0.1)]


def check_tpo(model, folder):
    module, rows = importlib.import_module("trl.experimental.tpo"), tiny.triples(7)
    for loss_type, smoothing in TPO_LOSSES:
        settings = {"loss_type": loss_type, "label_smoothing": smoothing, "beta": 0.2, "tpo_alpha": 0.6}
        compare(
            *ours(folder, "tpo", model, rows, **settings), trainer_for(module, "TPO", folder, model, rows, **settings)
        )
        print("equal:", loss_type)


def test_tpo(model, tmp_path):
    """TPO is only in an older TRL, which `make test` installs apart."""
    older = os.path.join(sys.prefix, "trl-with-tpo")
    assert os.path.isdir(older), "run `make test`"
    script = f"import pathlib, {__name__} as test; test.check_tpo({model!r}, pathlib.Path({str(tmp_path)!r}))"
    output = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": older}, capture_output=True, text=True
    )
    assert output.stdout.count("equal:") == len(TPO_LOSSES), output.stderr


def test_ktos_sft_term_is_the_token_mean_nll_of_desirable_answers(model, tmp_path):
    rows = tiny.feedback(12)
    with_term, _, scores = ours(tmp_path, "kto", model, rows, sft_weight=0.25)
    without, *_ = ours(tmp_path, "kto", model, rows)
    sft, _, sft_scores = ours(tmp_path, "sft", model, rows)
    added = with_term.objective.loss(scores) - without.objective.loss(scores)
    assert added.item() == pytest.approx(0.25 * sft.objective.loss(sft_scores).item())
