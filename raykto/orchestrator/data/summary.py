"""Counts what became of the data, and says it in words. `inspect` and every run use this."""

from typing import TypedDict

import numpy as np

from raykto.orchestrator.data.dataset import Data
from raykto.orchestrator.data.sharing import Sharing
from raykto.orchestrator.request import Request
from raykto.workers.kinds import Kind
from raykto.workers.records import Array, Fate, Form


class RowCounts(TypedDict, total=False):
    """`read` and `kept` count examples as the objective sees them: for KTO, a pair is two."""

    read: int
    kept: int
    held_out: int
    skipped: int
    by_label: dict[str, dict[str, int]]  # rows by fate
    unshared_tokens: int
    shared_tokens: int
    blank: int
    duplicates: int
    identical_pairs: int
    contradictions: int
    boundary_moved: int
    tools_unused: int
    held_out_overlap: int


_FORMS = {
    Form.WRAPPED: "plain strings became a user and an assistant turn (--plain_text raw keeps them as they are)",
    Form.RAW: "text was used as it is, without a chat template (--plain_text chat makes turns of it)",
}
_ODDITIES = {
    "blank": "blank answers, dropped",
    "duplicates": "duplicates of an earlier answer, kept",
    "identical_pairs": "pairs with identical answers, kept",
    "contradictions": "answers that are labelled both ways, kept",
    "boundary_moved": "answers start inside the prompt's last tokens (a trailing space, or a template's thinking tags)",
    "tools_unused": "rows have tools that the chat template does not show",
    "held_out_overlap": "held-out answers have a prompt that is also trained on",
}


def _distinct(*columns: Array) -> int:
    order = np.lexsort(columns)
    return int(np.any([column[order][1:] != column[order][:-1] for column in columns], axis=0).sum()) + bool(len(order))


def _oddities(data: Data) -> RowCounts:
    index = data.index
    judged = index[(index["kind"] <= Kind.DESIRABLE) & (index["fate"] != Fate.BLANK)]
    written = index[index["fate"] != Fate.BLANK]
    texts = judged["full_prompt_hash"], judged["full_answer_hash"]
    same = [judged[name][1:] == judged[name][:-1] for name in ("record", "full_answer_hash")]
    identical = int((same[0] & same[1]).sum())
    with_prompt = index["prompt_length"] > 1
    trained_prompts = index["full_prompt_hash"][~data.is_held_out & with_prompt]
    return {
        "blank": len(index) - len(written),
        "duplicates": len(written)
        - _distinct(written["full_prompt_hash"], written["full_answer_hash"], written["kind"]),
        "identical_pairs": identical,
        "contradictions": max(0, _distinct(*texts, judged["kind"]) - _distinct(*texts) - identical),
        "boundary_moved": int(index["boundary_moved"].sum()),
        "tools_unused": int(index["tools_unused"].sum()),
        "held_out_overlap": int(np.isin(index["full_prompt_hash"][data.is_held_out], trained_prompts).sum()),
    }


def summarize(data: Data, request: Request) -> RowCounts:
    index, labels = data.index[~data.is_held_out], {}
    for kind in Kind:
        if len(fates := index["fate"][index["kind"] == kind]):
            labels[kind.name.lower()] = {fate.name.lower(): int((fates == fate).sum()) for fate in Fate}
    skipped = sum(len(reading.rejects) for reading in data.readings if not reading.held_out)
    from_data = np.array([not reading.held_out for reading in data.readings])[data.index["source"]]
    sharing = Sharing.count(data, request.config)
    return {
        "read": int(from_data.sum()) // request.objective.answers + skipped,
        "kept": len(data.train),
        "held_out": len(data.held_out or ()),
        "skipped": len(data.rejects()),
        "by_label": labels,
        "unshared_tokens": sharing.unshared,
        "shared_tokens": sharing.shared,
        **_oddities(data),
    }


def describe(data: Data, summary: RowCounts, request: Request) -> list[str]:
    lines = [f"{each.name}: {each.rows:,} rows, {each.layout}" for each in data.readings[:10]]
    lines += [f"and {len(data.readings) - 10} more files"] if len(data.readings) > 10 else []
    lines += [
        f"{count:,} rows: {words}"
        for form, words in _FORMS.items()
        if (count := int((data.index["form"] == form).sum()))
    ]
    held_out = f", {summary['held_out']:,} held out" if summary["held_out"] else ""
    config = request.config
    lines.append(
        f"{summary['kept']:,} of {summary['read']:,} examples kept{held_out} "
        f"(max_length {config.max_length}, {config.truncation_mode})"
    )
    for label, fates in summary["by_label"].items():
        counts = f"{fates['whole']:,} whole, {fates['cut']:,} cut, {fates['dropped'] + fates['blank']:,} dropped"
        unused = request.objective.kinds and Kind[label.upper()] not in request.objective.kinds
        lines.append(f"  {label}: {f'{sum(fates.values()):,} not used' if unused else counts}")
    lines += [f"  {count:,} {_ODDITIES[name]}" for name, count in summary.items() if name in _ODDITIES and count]
    if summary["skipped"]:
        first = next(reading for reading in data.readings if reading.rejects)
        example = f"{first.place(first.rejects[0]['line'], first.rejects[0]['id'])}: {first.rejects[0]['reason']}"
        lines.append(f"  {summary['skipped']:,} broken rows skipped, such as {example}")
    fitted = vars(request.objective.fitted(data.train.desirable))
    if settled := [
        f"{name} {value:.3f}" for name, value in fitted.items() if value != getattr(request.objective, name)
    ]:
        lines.append(f"  auto: {', '.join(settled)}")
    whole, computed = summary["unshared_tokens"], summary["shared_tokens"]
    lines.append(
        f"Sharing saves about {whole - computed:,} of {whole:,} tokens ({1 - computed / whole:.0%}): "
        f"steps of {config.batch_size} compute {computed:,}."
    )
    return lines


def length_histogram(data: Data) -> list[tuple[str, int]]:
    """Lengths before truncation, in bins that double."""
    bins = np.ceil(np.log2(np.maximum(data.index["full_length"], 16))).astype(int)
    return [(f"≤ {2**power:,}", int((bins == power).sum())) for power in range(bins.min(), bins.max() + 1)]
