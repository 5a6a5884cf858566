"""A report as one HTML page. Its plots are inline SVG, so it loads nothing. Pure."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape

from pqslice.lab.bench.report import MARKS, html_table, opening
from pqslice.lab.bench.throughput import tables
from pqslice.lab.bench.throughput.plan import CLEAR, SLICE
from pqslice.lab.bench.throughput.results import Report, Row, Spread
from pqslice.lab.bench.throughput.tables import FIGURES, Section

WIDTH, HEIGHT, LEFT, TOP, BOTTOM, GAP = 1160, 280, 48, 34, 46, 24  # in the plot's units
WIDEST_BAR = 34
LOGARITHMIC = ("rtt_ms", "rtt_p99_ms", "cores_per_gbit")  # where the paths are orders of magnitude apart

Marks = dict[str, tuple[str, str]]  # a shape and a colour for each path


@dataclass(frozen=True)
class Scale:
    ticks: list[float]
    is_logarithmic: bool

    @classmethod
    def around(cls, values: Sequence[float], wants_logarithm: bool) -> "Scale":
        least, most = min(values), max(values) or 1
        if wants_logarithm and 0 < least < most / 8:
            powers = range(math.floor(math.log10(least)), math.ceil(math.log10(most)) + 1)
            return cls([10.0**power for power in powers], True)
        unit = 10.0 ** math.floor(math.log10(most / 5))
        step = next(unit * factor for factor in (1, 2, 5, 10) if 5 * unit * factor >= most)
        return cls([step * index for index in range(math.ceil(most / step) + 1)], False)

    def y(self, value: float) -> float:
        bend = math.log10 if self.is_logarithmic else float
        lowest, highest = bend(self.ticks[0]), bend(self.ticks[-1])
        return round(HEIGHT - BOTTOM - (HEIGHT - BOTTOM - TOP) * (bend(value) - lowest) / (highest - lowest), 1)


def page(report: Report) -> str:
    paths = dict.fromkeys([SLICE, CLEAR, *(path for row in report.rows for path in row.paths)])
    marks = dict(zip(paths, itertools.cycle(MARKS), strict=False))
    parts = [*opening("Throughput"), f"<p><code>{escape(report.command)}</code></p>"]
    parts.append(f"<p>{'<br>'.join(map(escape, tables.introduction(report)))}</p>")
    if (judged := tables.of_targets(report))[1]:
        parts += ["<h2>Targets</h2>", *html_table(*judged)]
    for section, rows in tables.sections(report):
        shown = dict.fromkeys(path for row in rows for path in row.paths)
        legend = (f'<span style="color: {marks[path][1]}">{marks[path][0]}</span> {escape(path)}' for path in shown)
        parts += [f"<h2>{section.title}</h2>", f"<p>{' &emsp; '.join(legend)}</p>"]
        parts += ['<div class="wide">', *_plot(section, rows, {path: marks[path] for path in shown}), "</div>"]
        parts += html_table(*tables.of_section(section, rows))
    if report.missing:
        parts += ["<h2>Missing</h2>", "<ul>", *(f"<li>{escape(each)}</li>" for each in report.missing), "</ul>"]
    return "\n".join([*parts, "</html>", ""])


def _plot(section: Section, rows: Sequence[Row], marks: Marks) -> Iterator[str]:
    figures = [name for name in section.figures if any(row.figure(path, name) for row in rows for path in marks)]
    figures = figures[: section.plotted]
    yield f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{section.title}; the table has the figures">'
    for index, name in enumerate(figures):
        width = WIDTH / len(figures)
        yield from _panel(section, rows, marks, name, index * width + LEFT, width - LEFT - GAP)
    yield "</svg>"


def _panel(section: Section, rows: Sequence[Row], marks: Marks, name: str, left: float, width: float) -> Iterator[str]:
    """Lines where the cases have an order, and otherwise bars. Whiskers reach from the least run to the most."""
    found = [(at, path, each) for at, row in enumerate(rows) for path in marks if (each := row.figure(path, name))]
    scale = Scale.around([end for *_, each in found for end in (each.least, each.most)], name in LOGARITHMIC)
    slot, is_line = width / len(rows), section.is_ordered and len(rows) > 1
    bar = 0 if is_line else min(WIDEST_BAR, 0.8 * slot / len(marks))

    def x(at: int, path: str) -> float:
        present = [each for each in marks if each in rows[at].paths]
        return round(left + (at + 0.5) * slot + bar * (present.index(path) - (len(present) - 1) / 2), 1)

    title = FIGURES[name] + " (logarithmic)" * scale.is_logarithmic
    yield f'<text class="heading" x="{left:.0f}" y="16">{title}</text>'
    for tick in scale.ticks:
        yield f'<line x1="{left:.0f}" x2="{left + width:.0f}" y1="{scale.y(tick)}" y2="{scale.y(tick)}"/>'
        yield f'<text class="tick" x="{left - 20:.0f}" y="{scale.y(tick) + 4}">{tick:g}</text>'
    for at, row in enumerate(rows):
        yield f'<text class="mark" x="{left + (at + 0.5) * slot:.0f}" y="{HEIGHT - 26}">{escape(row.case.label)}</text>'
    yield f'<text class="tick" x="{left + width / 2:.0f}" y="{HEIGHT - 8}">{section.axis}</text>'
    for path, (_, colour) in marks.items() if is_line else ():
        points = " ".join(f"{x(at, path)},{scale.y(each.median)}" for at, own, each in found if own == path)
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
    for at, path, each in found:
        yield f"<g><title>{escape(path)}: {tables.spread(each)}</title>"
        yield from _point(each, x(at, path), scale, marks[path], 0 if scale.is_logarithmic else bar)
        yield "</g>"


def _point(figure: Spread, x: float, scale: Scale, mark: tuple[str, str], bar: float) -> Iterator[str]:
    (shape, colour), y = mark, scale.y(figure.median)
    if bar:
        box = f'x="{x - bar / 2 + 1:.1f}" y="{y}" width="{bar - 2:.1f}" height="{HEIGHT - BOTTOM - y:.1f}"'
        yield f'<rect {box} fill="{colour}"/>'
    else:
        yield f'<text class="mark" x="{x}" y="{y + 4.5:.1f}" fill="{colour}">{shape}</text>'
    whisker = f"M{x - 3:.1f} {scale.y(figure.least)}h6m-3 0V{scale.y(figure.most)}m-3 0h6"
    if figure.least != figure.most:
        yield f'<path d="{whisker}" fill="none" stroke="{"currentColor" if bar else colour}"/>'
