"""A report as one HTML page, with no script and no other file."""

import math
from html import escape

from .findings import Findings, Row
from .text import HEADINGS, cells, describe, headline, label, printable, remarks

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 960, 300, 64, 12, 34
_STYLE = """
:root { color-scheme: light dark; --own: light-dark(#0b62c4, #6cb2ff);
  --bad: light-dark(#c2261a, #ff8072); --faint: light-dark(#667, #aab); --rule: #8884 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
pre { border-left: 4px solid var(--bad); padding: .6rem 1rem; background: #8881;
  white-space: pre-wrap; overflow-wrap: anywhere }
svg { width: 100%; height: auto } svg text { fill: var(--faint); font-size: 12px }
line { stroke: var(--rule) } polyline { fill: none; stroke: var(--faint); stroke-width: 1.5 }
.own { color: var(--own); fill: var(--own) } .bad { color: var(--bad); fill: var(--bad) }
.faint { color: var(--faint) } .scroll { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2rem .6rem; border-bottom: 1px solid var(--rule) }
#rows :is(th, td):nth-child(n+3):nth-child(-n+5) { text-align: right; white-space: nowrap }
tr.bad { font-weight: 600 } tr:target { outline: 2px solid var(--own) }
"""


def render(report: Findings) -> str:
    title = _escape(headline(report))
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
        *(f"<p>{_escape(note)}</p>" for note in remarks(report)),
    ]
    for row in report.culprits[:10]:
        parts.append("<pre>" + "\n".join(map(_escape, describe(row))) + "</pre>")
    parts += [
        "<h2>Error along the graph</h2>",
        '<p><span class="own">● own error</span> &emsp; <span class="bad">◆ culprit</span> &emsp;',
        '<span class="faint">― error, with what is inherited</span></p>',
        _plot(report.rows),
        '<h2>Rows</h2><div class="scroll"><table id="rows"><tr>',
        *(f"<th>{heading}</th>" for heading in ("row", *HEADINGS, "code")),
    ]
    for index, row in enumerate(report.rows):
        shown = "".join(f"<td>{_escape(cell)}</td>" for cell in cells(row))
        parts.append(
            f'<tr id="row{index}" class="{"bad" * row.culprit}" title="{_escape(row.detail)}">'
            f"<td>{index}{' ◆' * row.culprit}</td>{shown}"
            f"<td><code>{_escape(row.place.code)}</code></td></tr>"
        )
    parts.append("</table></div>")
    if report.unmatched:
        parts.append("<h2>Unmatched</h2><table><tr><th>what</th><th>reason</th></tr>")
        for entry in report.unmatched:
            nodes = _escape(", ".join(entry.nodes) or entry.event)
            parts.append(f"<tr><td>{nodes}</td><td>{_escape(entry.reason)}</td></tr>")
        parts.append("</table>")
    return "\n".join([*parts, "</html>\n"])


def _plot(rows: tuple[Row, ...]) -> str:
    """A log scale, with a line of its own below it for 0 and above it for infinity."""
    sizes = [e for row in rows for e in (row.error, row.own_error) if 0 < e < math.inf] or [1.0]
    low, high = math.floor(math.log10(min(sizes))), math.ceil(math.log10(max(sizes)))
    step = (high - low) // 10 + 1
    floor, ceiling = low - step, high + step

    def x(index: int) -> str:
        return f"{_LEFT + (index + 0.5) / len(rows) * (_WIDTH - _LEFT):.1f}"

    def y(error: float) -> str:
        power = floor if error == 0 else math.log10(error) if error < math.inf else ceiling
        return f"{_TOP + (ceiling - power) / (ceiling - floor) * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    summary = "Own and inherited error of each row, in execution order"
    parts = [f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{summary}">']
    ticks = {f"1e{power}": float(f"1e{power}") for power in range(low, high + 1, step)}
    for text, level in ({"0": 0.0, "inf, NaN": math.inf} | ticks).items():
        parts.append(
            f'<line x1="{_LEFT}" x2="{_WIDTH}" y1="{y(level)}" y2="{y(level)}"/>'
            f'<text x="{_LEFT - 8}" y="{y(level)}" dy="4" text-anchor="end">{text}</text>'
        )
    for index in range(0, len(rows), len(rows) // 12 + 1):
        parts.append(f'<text x="{x(index)}" y="{_HEIGHT - 12}" text-anchor="middle">{index}</text>')
    points = " ".join(f"{x(index)},{y(row.error)}" for index, row in enumerate(rows))
    parts.append(f'<text x="8" y="{_HEIGHT - 12}">row</text><polyline points="{points}"/>')
    for index, row in enumerate(rows):
        at = f"{x(index)},{y(row.own_error)}"
        mark = (
            f'<path class="bad" d="M{at}m0,-7l7,7l-7,7l-7,-7z"/>'
            if row.culprit
            else f'<circle class="own" r="3" transform="translate({at})"/>'
        )
        tip = _escape(f"{label(row)}: own error {row.own_error:.1e}, {row.place}")
        parts.append(f'<a href="#row{index}"><title>{tip}</title>{mark}</a>')
    return "\n".join([*parts, "</svg>"])


def _escape(text: str) -> str:
    return escape(printable(text))
