"""`bench pqc`'s results as one HTML page. Its plots are inline SVG, so it loads nothing."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from pqslice.lab.bench.pqc_results import NOTES, Measure, Results, Section, cells, describe, figure, sections

# Machines differ in shape too, for those who cannot tell the colours apart.
MARKS = (("●", "#1f77d0"), ("◆", "#d9650b"), ("■", "#1a9463"), ("▲", "#b455a8"), ("▼", "#8a8a2a"), ("✚", "#888888"))
WIDTH, NAMES, GAP, LINE, TOP = 1160, 330, 36, 21, 48  # in the plot's units

STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 1200px; margin: 2rem auto; padding: 0 1rem }
ul { list-style: none; padding: 0 }
.wide { overflow-x: auto; margin-bottom: 1.5rem }
svg { width: 100%; min-width: 900px; font-size: 13px; fill: currentColor }
svg line { stroke: #8884 }
svg .tick { font-size: 11px; opacity: .7; text-anchor: middle }
svg .mark { text-anchor: middle }
svg .heading { font-weight: 600 }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; width: 100% }
td, th { padding: .15rem .5rem; text-align: right; border-bottom: 1px solid #8883 }
td { white-space: nowrap }
tr > :nth-child(-n+2) { text-align: left }
"""


def page(reports: Sequence[Results]) -> str:
    legend = (
        f'<li><span style="color: {colour}">{shape}</span> {escape(describe(report))}</li>'
        for report, (shape, colour) in zip(reports, MARKS, strict=False)
    )
    parts = [
        *opening("What the algorithms cost"),
        *("<ul>", *legend, "</ul>"),
        f"<p>{'<br>'.join(map(escape, NOTES))}<br>Every axis is logarithmic.</p>",
    ]
    for section in sections(reports):
        parts += [f"<h2>{section.title}</h2>", '<div class="wide">', *_plot(section, reports), "</div>"]
        parts += html_table(*cells(section, reports))
    return "\n".join([*parts, "</html>", ""])


def opening(title: str) -> Iterator[str]:
    yield '<!doctype html><html lang="en"><meta charset="utf-8">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f"<title>pqslice: {title.lower()}</title><style>{STYLE}</style>"
    yield f"<h1>{title}</h1>"


def html_table(headings: Sequence[str], lines: Sequence[Sequence[str]]) -> Iterator[str]:
    yield '<div class="wide"><table>'
    for tag, line in [("th", headings), *(("td", line) for line in lines)]:
        yield "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in line) + "</tr>"
    yield "</table></div>"


def _plot(section: Section, reports: Sequence[Results]) -> Iterator[str]:
    """A line for each algorithm, a panel for each measure, and a mark for each machine."""
    height, plotted = TOP + LINE * len(section.rows), [each for each in section.measures if each.is_plotted]
    yield f'<svg viewBox="0 0 {WIDTH} {height}" role="img" aria-label="{section.title}; the table has the figures">'
    for index, row in enumerate(section.rows):
        top = TOP + index * LINE
        if not index or row.level != section.rows[index - 1].level:
            yield f'<line x1="0" x2="{WIDTH}" y1="{top}" y2="{top}"/>'
            yield f'<text class="heading" y="{top + 15}">Level {row.level}</text>'
        elif index % 2:
            yield f'<rect x="60" y="{top}" width="{WIDTH - 60}" height="{LINE}" fill="#8881"/>'
        yield f'<text x="64" y="{top + 15}">{escape(row.name)}{" *" * (row.kind == "classical")}</text>'
    step = (WIDTH - NAMES) / len(plotted)
    for index, measure in enumerate(plotted):
        yield from _panel(section, measure, reports, NAMES + index * step, step - GAP)
    yield "</svg>"


def _panel(section: Section, measure: Measure, reports: Sequence[Results], left: float, width: float) -> Iterator[str]:
    points = [
        (index, machine, value)
        for index, row in enumerate(section.rows)
        for machine, found in enumerate(row.found)
        if found and (value := measure.read(found))
    ]
    powers = [math.log10(value) for _, _, value in points]
    lowest, highest = math.floor(min(powers)), math.floor(max(powers)) + 1

    def place(power: float) -> str:
        return f"{left + width * (power - lowest) / (highest - lowest):.1f}"

    yield f'<text class="heading" x="{left:.1f}" y="16">{measure.title}</text>'
    for power in range(lowest, highest + 1):
        yield f'<line x1="{place(power)}" x2="{place(power)}" y1="{TOP - 4}" y2="{TOP + LINE * len(section.rows)}"/>'
        yield f'<text class="tick" x="{place(power)}" y="{TOP - 9}">{_short(power)}</text>'
    for (index, machine, value), exponent in zip(points, powers, strict=True):
        (shape, colour), y = MARKS[machine], TOP + index * LINE + 15
        hint = f"<title>{escape(reports[machine].label)}: {figure(value)}</title>"
        yield f'<text class="mark" x="{place(exponent)}" y="{y}" fill="{colour}">{shape}{hint}</text>'


def _short(power: int) -> str:
    thousands = max(0, min(power // 3, 3))
    return f"{10.0 ** (power - 3 * thousands):g}{('', 'k', 'M', 'G')[thousands]}"
