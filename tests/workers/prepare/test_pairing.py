import random
from collections import Counter

import numpy as np
import pytest

from raykto.workers.config import Config
from raykto.workers.errors import UsageError
from raykto.workers.objectives.kto import KTO
from raykto.workers.plan import load_sequences, require_partners, score_keys
from raykto.workers.prepare.pairing import deal, partners
from raykto.workers.records import hash64
from raykto.workers.training.batches import Batches
from tests.support import local, tiny


@pytest.mark.parametrize("seed", range(200))
def test_groups_and_partners(seed):
    rng = np.random.RandomState(seed)
    counts = rng.choice([[1], [2], [4], [1, 2, 3, 5], [1, 1, 1, 30], [7, 9]][seed % 6], rng.randint(2, 14))
    prompts = rng.permutation(np.repeat(rng.randint(0, 2**63, len(counts)).astype(np.uint64) * 2, counts))
    order = deal(prompts, rng.randint(0, 2**62, len(prompts)))
    assert sorted(order) == list(range(len(prompts)))
    dealt, total = prompts[order], len(prompts)
    partner = partners(dealt)
    assert (dealt[partner] != dealt).all()
    feasible = counts.max() <= total // 8 * 4 + total % 8 // 2 and total % 8 != 1 and len(counts) > 2
    for start in range(0, total, 8):
        group = dealt[start : start + 8].tolist()
        assert len(set(group)) == 1 + sum(a != b for a, b in zip(group, group[1:], strict=False))
        if feasible:
            assert max(Counter(group).values()) <= len(group) // 2
            assert sorted(partner[start : start + 8]) == list(range(start, start + len(group)))


def test_the_plan_follows_from_content_alone(model, tmp_path):
    rows = tiny.feedback(25) + tiny.rated_turns(25)
    orders = sorted(rows, key=lambda row: row["label"]), random.Random(0).sample(rows, len(rows))
    plans = [
        local.prepare(
            tmp_path, model=model, data=tiny.write_rows(tmp_path / f"{at}.jsonl", order), seed=at, batch_size=at + 3
        )[1].train
        for at, order in enumerate(orders)
    ]
    assert plans[0].digest() == plans[1].digest()
    assert 0 < plans[0].desirable[:16].sum() < 16  # a file sorted by label is mixed


@pytest.mark.parametrize("mode", ["keep_start", "keep_end", "keep_completion", "drop"])
def test_mismatched_sequences_fit_and_keys_stand_for_their_tokens(model, feedback, tmp_path, mode):
    _, data = local.prepare(tmp_path, model=model, data=feedback, max_length=30, truncation_mode=mode)
    for slots in data.train.slots:
        own, mismatched = load_sequences(data.store, slots)
        assert np.array_equal(own.prompt, mismatched.prompt) and len(mismatched.completion)
        assert len(mismatched) == min(30, len(own.prompt) + len(data.store.row(slots[1]["answer_row"]).completion))
        for slot, sequence in zip(slots, (own, mismatched), strict=True):
            assert len(sequence) <= 30
            assert (slot["prompt_hash"], slot["answer_hash"]) == (hash64(sequence.prompt), hash64(sequence.completion))
    assert score_keys(data.train.slots).shape == data.train.slots.shape


def test_one_distinct_prompt_is_refused(model, tmp_path):
    rows = [row | {"prompt": tiny.user("why")} for row in tiny.feedback(5)]
    inputs, data = local.prepare(tmp_path, model=model, data=tiny.write_rows(tmp_path / "rows.jsonl", rows))
    with pytest.raises(UsageError, match="apo_zero_unpaired"):
        require_partners(data.train, inputs.request.objective)


@pytest.mark.parametrize("size", [1, 5, 8, 16, 100])
def test_each_epoch_has_every_example_once_in_whole_groups(size):
    batches = Batches(43, Config(batch_size=size, epochs=2))
    epochs = np.concatenate([batches[step] for step in range(1, batches.steps + 1)]).reshape(2, 43)
    for epoch in epochs:
        assert sorted(epoch) == list(range(43)) and epoch[-3:].tolist() == [40, 41, 42]
        assert (np.diff(epoch[:40].reshape(5, 8)) == 1).all()
    assert epochs[0].tolist() != epochs[1].tolist()
    short = Batches(43, Config(batch_size=size, max_steps=2))
    assert set(short.used()) == {*short[1], *short[2]}


def dealt(folder, model, rows, **options):
    """The rows in dealt order, and each one's partner."""
    _, data = local.prepare(folder, model=model, data=tiny.write_rows(folder / "rows.jsonl", rows), **options)
    lines = data.index["line"][data.train.slots["answer_row"]]
    return [[rows[line - 1] for line in column] for column in lines.T]


def opening(row):
    return str(row["prompt"][:2])


def test_groups_hold_conversations_and_partners_come_from_another(model, tmp_path):
    rows, others = dealt(tmp_path, model, random.Random(0).sample(tiny.rated_turns(400, systems=2), 400))
    assert all(opening(row) != opening(other) for row, other in zip(rows, others, strict=True))
    groups = [rows[start : start + 8] for start in range(0, 400, 8)]
    assert np.mean([len(set(map(opening, group))) for group in groups]) < 3.5
    for conversation in set(map(opening, rows)):
        turns = [len(row["prompt"]) for row in rows if opening(row) == conversation]
        assert turns == sorted(turns)


def test_steps_stay_a_fair_sample_of_labels_and_system_prompts(model, tmp_path):
    rows = tiny.rated_turns(640, systems=2)
    rows = [row | {"label": row["prompt"][0] == rows[0]["prompt"][0]} for row in rows]
    labels = np.array([row["label"] for row in dealt(tmp_path, model, sorted(rows, key=opening))[0]])
    batches = Batches(640, Config(batch_size=32))
    shares = [labels[batches[step]].mean() for step in range(1, batches.steps + 1)]
    assert min(shares) > 0 and max(shares) < 1 and abs(labels[:320].mean() - labels[320:].mean()) < 0.25


def as_transcript(row):
    speakers = {"system": "System", "user": "Human", "assistant": "Assistant"}
    prompt = "".join(f"\n\n{speakers[turn['role']]}: {turn['content']}" for turn in row["prompt"])
    return row | {"prompt": f"{prompt}\n\nAssistant:", "completion": f" {row['completion'][0]['content']}"}


def as_rendered(row):
    prompt = tiny.tokenizer().apply_chat_template(row["prompt"], tokenize=False, add_generation_prompt=True)
    return row | {"prompt": prompt, "completion": row["completion"][0]["content"]}


@pytest.mark.parametrize("form", [as_transcript, as_rendered])
def test_conversations_are_found_in_text_too(model, tmp_path, form):
    rows, others = dealt(tmp_path, model, [form(row) | {"of": opening(row)} for row in tiny.rated_turns(64)])
    assert all(row["of"] != other["of"] for row, other in zip(rows, others, strict=True))
    assert sum(a["of"] == b["of"] for a, b in zip(rows, rows[1:], strict=False)) > 32


@pytest.mark.parametrize("strangers", [0, 3])
def test_a_first_turn_that_most_rows_have_is_no_conversation(model, tmp_path, strangers):
    example = tiny.user("what is a cat") + tiny.assistant("a cat is not a dog")
    rows = [row | {"prompt": example + row["prompt"]} for row in tiny.feedback(200)] + tiny.feedback(strangers, seed=1)
    rows, others = dealt(tmp_path, model, rows)
    assert all(row["prompt"] != other["prompt"] for row, other in zip(rows, others, strict=True))
    assert len({str(other) for other in others}) > 190


def test_conversations_that_truncation_gives_one_prompt_are_no_partners(model, tmp_path):
    ending = tiny.assistant("why " * 30) + tiny.user("what")
    rows = [row | {"prompt": row["prompt"] + ending, "completion": tiny.assistant("good")} for row in tiny.feedback(8)]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows + tiny.feedback(8, seed=1))
    _, data = local.prepare(tmp_path, model=model, data=data, max_length=30, truncation_mode="keep_end")
    own, partner = data.index["prompt_hash"][data.train.slots["answer_row"]].T
    assert max(Counter(own.tolist()).values()) == 8 and (own != partner).all()


def test_auto_weights_balance_the_labels():
    desirable = np.arange(100) < 10
    both = KTO().fitted(desirable)
    assert (both.desirable_weight, both.undesirable_weight) == pytest.approx((5, 5 / 9))
    assert KTO(undesirable_weight=2).fitted(desirable) == KTO(desirable_weight=1, undesirable_weight=2)
    assert KTO().fitted(np.ones(5, bool)).desirable_weight == 1
