"""The prepared data of a job: its rows, and the examples to train and to evaluate on."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from raykto.orchestrator.data.reading import Reading
from raykto.orchestrator.request import Request
from raykto.workers.errors import UsageError
from raykto.workers.plan import Plan, build_plan, select_rows
from raykto.workers.prepare.index import held_out, join_indexes
from raykto.workers.records import Array, Fate, Reject
from raykto.workers.token_store import TokenStore


class PlacedReject(Reject):
    source: str


@dataclass(frozen=True)
class Data:
    readings: list[Reading]
    index: Array
    is_held_out: Array  # per row of the index
    store: TokenStore
    train: Plan
    held_out: Plan | None

    def place(self, row: int, with_id: bool = True) -> str:
        entry = self.index[row]
        return self.readings[entry["source"]].place(int(entry["line"]), self.store.id(row) if with_id else None)

    def with_reference(self, logps_of: Callable[[Array], Array]) -> "Data":
        train = self.train.with_reference(logps_of(self.train.slots))
        held_out = self.held_out.with_reference(logps_of(self.held_out.slots)) if self.held_out else None
        return replace(self, train=train, held_out=held_out)

    def rejects(self) -> list[PlacedReject]:
        return [PlacedReject(source=reading.name, **reject) for reading in self.readings for reject in reading.rejects]


def _nothing_left(index: Array, what: str, request: Request) -> UsageError:
    dropped, blank = (int((index["fate"] == fate).sum()) for fate in (Fate.DROPPED, Fate.BLANK))
    advice = " Raise --max_length, or give --truncation_mode keep_completion." if dropped else ""
    if request.objective.kinds and (unused := int((~np.isin(index["kind"], request.objective.kinds)).sum())):
        advice += f" {unused} have a label that it does not train on."
    return UsageError(
        f"No {what} example is left for {request.objective.name}: of {len(index)} usable answers, {dropped} do not "
        f"fit in {request.config.max_length} tokens and {blank} are blank.{advice}"
    )


def assemble(request: Request, readings: list[Reading], indexes: list[Array], store: TokenStore) -> Data:
    config, objective, index = request.config, request.objective, join_indexes(indexes)
    aside = np.array([reading.held_out for reading in readings])[index["source"]]
    if config.eval_fraction:
        aside = held_out(index, config.eval_fraction, config.columns.group is not None)

    def plan(among: Array, what: str) -> Plan:
        if not len(rows := select_rows(index, among, objective)):
            raise _nothing_left(index[among], what, request)
        return build_plan(index, rows, objective, store, config.max_length)

    train = plan(~aside, "training")
    return Data(readings, index, aside, store, train, plan(aside, "held-out") if config.evaluates else None)
