"""Small inline SVG charts, so that the report needs no script and no network.

matplotlib took 0.8 s to import and draw a report's eight charts, which every run would wait for. These take 0.03 s.
"""

from html import escape

import numpy as np

from raykto.workers.records import Array

WIDTH, HEIGHT, LEFT, BOTTOM, TOP, RIGHT = 380, 200, 54, 22, 8, 12
MOST_POINTS = 400
_COLOURS = {"undesirable": "#d1495b", "desirable": "#2a9d8f", "eval": "#e9a820", "raw": "#999999"}


def _colour(name: str) -> str:
    return next((colour for word, colour in _COLOURS.items() if word in name), "#30638e")


class _Axes:
    def __init__(self, xs: Array, ys: Array) -> None:
        self.x, self.y = (
            (float(a.min()), float(a.max()) if a.max() > a.min() else float(a.min()) + 1) for a in (xs, ys)
        )

    def across(self, x: float) -> float:
        return LEFT + (x - self.x[0]) / (self.x[1] - self.x[0]) * (WIDTH - LEFT - RIGHT)

    def up(self, y: float) -> float:
        return HEIGHT - BOTTOM - (y - self.y[0]) / (self.y[1] - self.y[0]) * (HEIGHT - BOTTOM - TOP)

    def figure(self, title: str, names: list[str], marks: str) -> str:
        grid = "".join(
            f'<line x1="{LEFT}" x2="{WIDTH - RIGHT}" y1="{self.up(y):.1f}" y2="{self.up(y):.1f}" stroke="#e3e3e3"/>'
            f'<text x="{LEFT - 5}" y="{self.up(y) + 4:.1f}" text-anchor="end">{y:.3g}</text>'
            for y in np.linspace(*self.y, 4)
        )
        ticks = "".join(
            f'<text x="{self.across(x):.1f}" y="{HEIGHT - 6}" text-anchor="{anchor}">{x:.6g}</text>'
            for x, anchor in zip(self.x, ("start", "end"), strict=True)
        )
        key = " ".join(f'<span style="color:{_colour(name)}">■ {escape(name)}</span>' for name in names)
        return (
            f"<figure><figcaption><b>{escape(title)}</b> {key}</figcaption>"
            f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">'
            f"{grid}{ticks}{marks}</svg></figure>"
        )


def curves(title: str, series: dict[str, list[tuple[float, float]]]) -> str:
    """A long series is shown as the means of MOST_POINTS stretches."""
    lines = {
        name: np.array([part.mean(axis=0) for part in np.array_split(np.array(points), min(len(points), MOST_POINTS))])
        for name, points in series.items()
        if points
    }
    if not lines:
        return ""
    axes, marks = _Axes(*np.concatenate(list(lines.values())).T), ""
    for name, points in lines.items():
        path = " ".join(f"{axes.across(x):.1f},{axes.up(y):.1f}" for x, y in (*points[:1], *points))
        marks += (
            f'<polyline points="{path}" fill="none" stroke="{_colour(name)}" stroke-width="2" stroke-linecap="round"/>'
        )
    return axes.figure(title, list(lines), marks)


def histograms(title: str, samples: dict[str, Array]) -> str:
    samples = {name: values for name, values in samples.items() if len(values)}
    if not samples:
        return ""
    edges = np.histogram_bin_edges(np.concatenate(list(samples.values())), 24)
    counts = {name: np.histogram(values, edges)[0] for name, values in samples.items()}
    axes, marks = _Axes(edges, np.concatenate([[0], *counts.values()])), ""
    width = axes.across(edges[1]) - axes.across(edges[0]) - 1
    for name, heights in counts.items():
        for edge, count in zip(edges, heights, strict=False):
            box = f'x="{axes.across(edge):.1f}" y="{axes.up(count):.1f}" height="{axes.up(0) - axes.up(count):.1f}"'
            marks += f'<rect {box} width="{width:.1f}" fill="{_colour(name)}" opacity="0.55"/>'
    return axes.figure(title, list(counts), marks)
