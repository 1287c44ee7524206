"""Held-out AUC of the implicit reward, after raykto's defaults and after TRL at the same settings."""

import json
from functools import partial
from itertools import groupby

import numpy as np

from benchmarks import raykto_runs, trl_runs
from benchmarks.cases import MODEL, TRL_SETTINGS
from raykto.workers.config import Config

PROMPTS = {"train": 24, "held-out": 24}  # four answers each
LONGEST_PROMPT = 1100  # characters; TRL's time grows with it


def _write_slices(bench, scratch):
    rows = map(json.loads, (bench.workloads / "long-prompt.jsonl").open(encoding="utf-8"))
    prompts = {json.dumps(prompt): list(answers) for prompt, answers in groupby(rows, key=lambda row: row["prompt"])}
    short = [answers for prompt, answers in prompts.items() if len(prompt) < LONGEST_PROMPT]
    order = iter(np.random.RandomState(0).permutation(len(short)))
    for name, count in PROMPTS.items():
        (scratch / f"{name}.jsonl").write_text(
            "".join(json.dumps(row) + "\n" for _ in range(count) for row in short[next(order)])
        )


def _held_out_auc(scratch, trained):
    """One scorer judges both models."""
    from raykto.workers.model.loading.spec import ModelSpec
    from raykto.workers.plan import load_sequences
    from raykto.workers.reference.scorer import ScorerSpec, load_scorer
    from raykto.workers.training.metrics import auc
    from tests.support import local

    _, data = local.prepare(scratch, model=MODEL, data=str(scratch / "held-out.jsonl"))
    sequences = load_sequences(data.store, data.train.slots[:, 0])
    after, before = (
        load_scorer(ScorerSpec("torch", ModelSpec(name), "fp32", 4096, 2)).score(sequences)
        for name in (str(trained), MODEL)
    )
    return auc(after - before, data.train.desirable)


def _order_as_raykto(scratch):
    """TRL shuffles single rows, and raykto keeps a prompt's answers in one step. This takes that difference out."""
    from raykto.workers.training.batches import Batches
    from tests.support import local

    file = scratch / "train.jsonl"
    inputs, data = local.prepare(scratch, model=MODEL, data=str(file))
    rows = data.train.slots["answer_row"][Batches(len(data.train), inputs.request.config).used(), 0]
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join(lines[line - 1] for line in data.index["line"][rows]))


def compare(bench):
    def ours(scratch):
        _write_slices(bench, scratch)
        figures = raykto_runs.launch(scratch, "kto", "--model", MODEL, "--data", scratch / "train.jsonl")
        return {
            "auc": _held_out_auc(scratch, scratch / "out/model"),
            "wall": figures["wall"],
            "rows": figures["result"]["rows"]["kept"],
        }

    def theirs(scratch, same_batches):
        _write_slices(bench, scratch)
        if same_batches:
            _order_as_raykto(scratch)
        labels = [json.loads(line)["label"] for line in (scratch / "train.jsonl").open()]
        weights = {
            "desirable_weight": len(labels) / 2 / sum(labels),
            "undesirable_weight": len(labels) / 2 / labels.count(False),
        }
        spec = {"objective": "kto", "model": MODEL, "data": str(scratch / "train.jsonl"), "in_order": same_batches}
        spec |= {"batch_size": Config.batch_size, "max_length": Config.max_length}
        figures = trl_runs.launch(scratch, settings=TRL_SETTINGS["kto"] | weights, **spec)
        return {"auc": _held_out_auc(scratch, scratch / "out/model"), "wall": figures["wall"], "rows": figures["rows"]}

    sides = {
        "raykto": ours,
        "trl": partial(theirs, same_batches=False),
        "trl-same-batches": partial(theirs, same_batches=True),
    }
    for name, measure in sides.items():
        print(f"quality, {name}: {bench.measured(f'quality.{name}', measure)}")
