"""The examples of a run, as the sequences that each needs scored."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from raykto.workers.errors import UsageError
from raykto.workers.kinds import Kind
from raykto.workers.objectives.base import Objective
from raykto.workers.prepare.pairing import conversation_keys, deal, partners
from raykto.workers.records import Array, Sequence, hash64
from raykto.workers.token_store import TokenStore

SLOT = np.dtype(
    [
        *((name, np.int32) for name in ("prompt_row", "answer_row", "prompt_length", "length", "scored")),
        ("prompt_hash", np.uint64),
        ("answer_hash", np.uint64),
    ]
)


@dataclass(frozen=True)
class Plan:
    """Examples are in dealt order. Each has `trained` sequences with gradients, then perhaps a mismatched one."""

    slots: Array  # [examples, sequences] of SLOT
    trained: int
    desirable: Array  # [examples], of the first sequence
    reference: Array  # [examples, sequences] log-probs; 0 until scored, NaN where no step needs them

    def __len__(self) -> int:
        return len(self.slots)

    def digest(self) -> str:
        return hashlib.sha256(score_keys(self.slots).tobytes() + self.desirable.tobytes()).hexdigest()[:32]

    def with_reference(self, reference: Array) -> "Plan":
        return replace(self, reference=reference)


def score_keys(slots: Array) -> Array:
    """Sixteen bytes that stand for a sequence's token ids and where its completion starts. They sort by prompt."""
    return np.stack([slots["prompt_hash"], slots["answer_hash"]], axis=-1).astype(">u8").view("S16")[..., 0]


def load_sequences(store: TokenStore, slots: Array) -> list[Sequence]:
    return [store.sequence(*slot) for slot in slots[["prompt_row", "answer_row", "length"]].tolist()]


def select_rows(index: Array, among: Array, objective: Objective) -> Array:
    """[examples, trained] row numbers: the examples that have all their rows."""
    if objective.answers == 1:
        return np.flatnonzero(among & (index["length"] > 0) & np.isin(index["kind"], objective.kinds))[:, None]
    rows = np.flatnonzero(among).reshape(-1, objective.answers)
    return rows[(index["length"][rows] > 0).all(axis=1)]


def build_plan(index: Array, rows: Array, objective: Objective, store: TokenStore, max_length: int) -> Plan:
    first = index[rows[:, 0]]
    content = index["answer_hash"][rows] * np.arange(1, 2 * rows.shape[1], 2, dtype=np.uint64)
    answers = content.sum(axis=1) + first["kind"].astype(np.uint64)
    conversations = conversation_keys(first)
    order = deal(conversations, first["branch"], first["prompt_length"], first["prompt_hash"], answers)
    rows, conversations = rows[order], conversations[order]
    slots = np.empty(rows.shape, SLOT)
    slots["prompt_row"] = slots["answer_row"] = rows
    for name in ("prompt_length", "length", "scored", "prompt_hash", "answer_hash"):
        slots[name] = index[name][rows]
    if objective.needs_partners and (conversations != conversations[0]).any():
        own = slots[:, 0]
        slots = np.column_stack([slots, _mismatched(own, own[partners(conversations)], index, store, max_length)])
    return Plan(slots, rows.shape[1], index["kind"][rows[:, 0]] != Kind.UNDESIRABLE, np.zeros(slots.shape))


def require_partners(plan: Plan, objective: Objective) -> None:
    if objective.needs_partners and plan.slots.shape[1] == plan.trained:
        raise UsageError(objective.without_partners)


def _mismatched(own: Array, partner: Array, index: Array, store: TokenStore, max_length: int) -> Array:
    """Each row's prompt with as much of its partner's completion as fits."""
    slots = own.copy()
    slots["answer_row"], slots["answer_hash"] = partner["answer_row"], partner["answer_hash"]
    slots["length"] = np.minimum(index["stored_length"][partner["answer_row"]], max_length - own["prompt_length"])
    slots["scored"] = slots["length"]
    changed = np.flatnonzero(slots["length"] != partner["length"])
    for at in changed[np.argsort(slots["answer_row"][changed])]:
        slots["answer_hash"][at] = hash64(store.row(slots["answer_row"][at]).completion[: slots["length"][at]])
    return slots
