"""`report.html`: one page that says whether the run was healthy and whether the model got better."""

from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from raykto.orchestrator.data.dataset import Data
from raykto.orchestrator.logs import duration
from raykto.orchestrator.masking import masked
from raykto.orchestrator.reporting.charts import curves, histograms
from raykto.orchestrator.reporting.result import Result
from raykto.orchestrator.request import Request
from raykto.workers.kinds import Kind
from raykto.workers.prepare.tokenization import TokenizerSpec
from raykto.workers.training.metrics import Metrics

DISAGREEMENTS = 10
CELL = 500  # characters
_STYLE = """body{font:15px/1.45 system-ui,sans-serif;color:#222;max-width:1200px;margin:2em auto;padding:0 1em}
.charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(340px,1fr));gap:1em}figure{margin:0}
figcaption{font-size:13px}svg text{font-size:11px;fill:#555}table{border-collapse:collapse;margin:.6em 0}
td,th{border-bottom:1px solid #ddd;padding:.3em .8em;text-align:left;vertical-align:top;white-space:pre-wrap}
td{overflow-wrap:anywhere;min-width:6em}.warning{background:#fff4e0;padding:.6em 1em;border-left:4px solid #e9a820}"""
_CURVES = {
    "Loss": ("loss", "eval/loss"),
    "Rewards": ("rewards/desirable", "rewards/undesirable"),
    "Margin": ("rewards/margin", "eval/rewards/margin"),
    "KL": ("kl_raw", "kl"),
    "Gradient norm": ("grad_norm",),
    "Held-out AUC": ("eval/auc",),
}


@dataclass(frozen=True)
class Findings:
    request: Request
    result: Result
    steps: list[Metrics]
    evaluations: list[Metrics]
    data: Data
    rewards: list[float]  # of the last evaluation
    tokenizer: TokenizerSpec


class _Ending(str):
    """Text whose end matters more than its start."""


def _cell(value: Any) -> str:
    """Users' text reaches the page only through this. It is masked first, since a cut can hide a secret's shape."""
    text = f"{value:.4g}" if isinstance(value, float) else masked(str(value))
    if len(text) > CELL:
        text = f"…{text[-CELL:]}" if isinstance(value, _Ending) else f"{text[:CELL]}…"
    return escape(text)


def _table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    def line(cells: Iterable[Any], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{_cell(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{line(header, 'th')}{''.join(line(row, 'td') for row in rows)}</table>"


def _held_out(data: Data, rewards: list[float], tokenizer: TokenizerSpec, with_text: bool) -> tuple[str, str]:
    """The distribution of rewards, and the rows that most contradict their labels."""
    if not (data.held_out and rewards):
        return "", ""
    values, plan = np.array(rewards), data.held_out
    rows = plan.slots["answer_row"][:, : len(values) // len(plan)].ravel()
    desirable = data.index["kind"][rows] == Kind.DESIRABLE
    chart = histograms("Held-out rewards", {"desirable": values[desirable], "undesirable": values[~desirable]})
    middle = np.mean([values[side].mean() for side in (desirable, ~desirable) if side.any()])
    if len(values) > len(plan):  # an answer of a pair is judged against the other, which is then listed beside it
        middle = values.reshape(len(plan), -1).mean(axis=1).repeat(2)
    against = (np.where(desirable, -1, 1) * (values - middle)).round(9)
    worst = [at for at in np.argsort(-against, kind="stable")[:DISAGREEMENTS] if against[at] > 0]
    decoder, lines = tokenizer.load() if with_text and worst else None, []
    for at in worst:
        line = [data.place(rows[at], with_id=with_text), Kind(desirable[at]).name.lower(), float(values[at])]
        if decoder:
            sequence = data.store.row(rows[at])
            prompt, answer = (
                decoder.decode(ids, skip_special_tokens=True) for ids in (sequence.prompt, sequence.completion)
            )
            line += [_Ending(prompt), answer]
        lines.append(line)
    header = ["row", "label", "reward", *(["prompt", "answer"] if with_text else [])]
    intro = "<h2>Rows the model disagrees with</h2><p>Their rewards suit the other label best: check them.</p>"
    return chart, intro + _table(header, lines) if lines else ""


def render_report(findings: Findings, with_text: bool) -> str:
    request, result, data, evaluations = findings.request, findings.result, findings.data, findings.evaluations
    title = escape(masked(f"{request.objective.name.upper()} on {request.config.model}"))
    page = [f"<h1>{title}</h1><p>{result['steps']:,} steps on {result['rows']['kept']:,} examples.</p><h2>Health</h2>"]
    page += [f'<p class="warning">{escape(text)}</p>' for text in result["warnings"].values()] or [
        "<p>No warnings.</p>"
    ]
    if evaluations:
        names = [
            name for name in ("eval/loss", "eval/auc", "eval/accuracy", "eval/rewards/margin") if name in evaluations[0]
        ]
        shown = {"before": evaluations[0], "best": result["best"], "after": evaluations[-1]}
        lines = ([when, figures["step"], *(figures[name] for name in names)] for when, figures in shown.items())
        page += [f"<h2>On {result['rows']['held_out']:,} held-out examples</h2>", _table(["", "step", *names], lines)]
    else:
        page.append("<p>Nothing was held out. --eval_fraction 0.05 shows whether the model gets better.</p>")
    distribution, disagreements = _held_out(data, findings.rewards, findings.tokenizer, with_text)
    history = [*findings.steps, *evaluations]
    charts = [
        curves(name, {key: [(row["step"], row[key]) for row in history if key in row] for key in keys})
        for name, keys in _CURVES.items()
    ]
    lengths = {kind.name.lower(): data.index["full_length"][data.index["kind"] == kind] for kind in Kind}
    charts += [distribution, histograms("Tokens before truncation", lengths)]
    page.append(f'<h2>Curves and distributions</h2><div class="charts">{"".join(charts)}</div>')
    fates = ([label, *counts.values()] for label, counts in result["rows"]["by_label"].items())
    page += [
        f"<h2>Truncation at {request.config.max_length:,} tokens</h2>",
        _table(["", "whole", "cut", "dropped", "blank"], fates),
    ]
    if with_text and result["samples"]:
        samples = ([_Ending(sample["prompt"]), sample["before"], sample["after"]] for sample in result["samples"])
        page += ["<h2>Samples</h2>", _table(["prompt", "before", "after"], samples)]
    times = (
        [name, duration(stage["seconds"]), "cached" * stage.get("cached", False)]
        for name, stage in result["stages"].items()
    )
    page += [disagreements, "<h2>Time</h2>", _table(["stage", "time", ""], times)]
    policy = "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
    head = f'<meta charset="utf-8">{policy}<title>{title}</title><style>{_STYLE}</style>'
    return f'<!doctype html><html lang="en"><head>{head}</head><body>{"".join(page)}</body></html>\n'
