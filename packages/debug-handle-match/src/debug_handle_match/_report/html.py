"""A report as one HTML page that loads nothing. It has no script: CSS sorts and folds the rows."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from . import plots
from .findings import KINDS, Findings, Layer, Row
from .plots import escape
from .text import describe, headline, label, remarks

_UNFOLDED = 60
"""With more rows, a group starts folded unless it has a culprit."""
_STYLE = """
:root { color-scheme: light dark; --own: light-dark(#0b62c4, #6cb2ff);
  --bad: light-dark(#c2261a, #ff8072); --faint: light-dark(#667, #aab); --rule: #8884 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 90rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin-top: 2rem }
pre { border-left: 4px solid var(--bad); padding: .6rem 1rem; background: #8881;
  white-space: pre-wrap; overflow-wrap: anywhere }
svg { width: 100%; height: auto } svg text { fill: var(--faint); font-size: 13px }
line { stroke: var(--rule) } polyline { fill: none; stroke: var(--faint); stroke-width: 1.5 }
.own, .rounding { color: var(--own); fill: var(--own) } .bad { color: var(--bad); fill: var(--bad) }
.weights { color: #8a8a2e; fill: #8a8a2e } .clipping { color: #d9730d; fill: #d9730d }
.faint { color: var(--faint) }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px }
th, td { text-align: left; padding: .2rem .5rem; overflow-wrap: anywhere }
tr { border-bottom: 1px solid var(--rule) } label { cursor: pointer }
#rows { display: flex; flex-direction: column; min-width: 60rem }
#rows :is(thead, tbody) { display: contents }
#rows tr { display: grid; scroll-margin-top: 4rem; grid-template-columns:
  4rem minmax(0, 3fr) minmax(0, 4fr) 7.5rem 7rem 5.5rem minmax(0, 5fr) minmax(0, 8fr) }
#rows thead tr { position: sticky; top: 0; order: -1; background: Canvas }
#rows :is(th, td):nth-child(n+4):nth-child(-n+6) { text-align: right }
#rows input { position: absolute; opacity: 0 }
#rows label:has(:focus-visible), tr:target { outline: 2px solid var(--own) }
thead label::after { content: " \\2195"; color: var(--faint) }
thead label:has(:checked)::after { content: " \\25be"; color: var(--own) }
.group th { grid-column: 1 / -1; background: #8882 } .group label { display: block }
.group label::before { content: "\\25be  " }
.group label:has(:checked)::before { content: "\\25b8  " }
.group span { font-weight: 400 } tr.bad { font-weight: 600 }
#rows:has(#by-row:checked) tbody:has(:checked) tr[id]:not(:target),
#rows:not(:has(#by-row:checked)) .group { display: none }
"""


def _worst_first(error: float) -> float:
    return -math.inf if math.isnan(error) else -error


#: Each column's heading, its text, and what it is sorted by.
_COLUMNS: dict[str, tuple[Callable[[Row], str], Callable[[Row], Any]]] = {
    "nodes": (label, label),
    "shape": (lambda row: row.shape, lambda row: -math.prod(_sizes(row))),
    "own error": (lambda row: f"{row.own_error:.1e}", lambda row: _worst_first(row.own_error)),
    "SQNR dB": (lambda row: f"{row.sqnr:.1f}", lambda row: _worst_first(row.own_error)),
    "error": (lambda row: f"{row.error:.1e}", lambda row: _worst_first(row.error)),
    "source": (lambda row: str(row.place), lambda row: (row.place.filename, row.place.lineno)),
    "code": (lambda row: row.place.code, lambda row: row.place.code),
}


def _sizes(row: Row) -> list[int]:
    return list(map(int, re.findall(r"\d+", row.shape.partition("[")[2])))


def render(report: Findings) -> str:
    parts = [f"<p>{escape(note)}</p>" for note in remarks(report)]
    for row in report.culprits[:10]:
        parts.append("<pre>" + "\n".join(map(escape, describe(row))) + "</pre>")
    parts += [
        *_costs(report.layers),
        "<h2>Error along the graph</h2>",
        '<p><span class="own">● own error</span> &emsp; <span class="bad">◆ culprit</span> &emsp;',
        '<span class="faint">― error, with what is inherited</span></p>',
        plots.errors(report.rows),
        *_table(report.rows),
    ]
    if report.unmatched:
        parts.append("<h2>Unmatched</h2><table><tr><th>what</th><th>reason</th></tr>")
        for entry in report.unmatched:
            nodes = escape(", ".join(entry.nodes) or entry.event)
            parts.append(f"<tr><td>{nodes}</td><td>{escape(entry.reason)}</td></tr>")
        parts.append("</table>")
    return _page(headline(report), parts)


def render_layers(title: str, layers: Sequence[Layer]) -> str:
    parts = [*_costs(layers), "<h2>Layers</h2><table><tr>"]
    parts += (f"<th>{x}</th>" for x in ("layer", "alone, dB", "mainly", "source", "leave in float"))
    for layer in layers:
        sqnr = f"{'' if layer.is_measured else '~'}{layer.sqnr:.1f}"
        cells = layer.name, sqnr, layer.cause, str(layer.place), ", ".join(layer.nodes)
        parts.append("</tr><tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in cells))
    return _page(title, [*parts, "</tr></table>"])


def _page(title: str, parts: list[str]) -> str:
    sorts = (
        f"#rows:has(#by-{n}:checked) tr[id] {{ order: var(--{n}) }}" for n in range(len(_COLUMNS))
    )
    head = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title><style>{_STYLE}",
        *sorts,
        f"</style><h1>{escape(title)}</h1>",
    ]
    return "\n".join([*head, *parts, "</html>\n"])


def _costs(layers: Sequence[Layer]) -> list[str]:
    if not layers:
        return []
    legend = " &emsp; ".join(f'<span class="{kind}">■ {kind}</span>' for kind in KINDS)
    about = "The output's error if only that layer is quantized, and the share of each cause."
    return ["<h2>What the layers cost</h2>", f"<p>{about} &emsp; {legend}</p>", plots.costs(layers)]


def _table(rows: Sequence[Row]) -> list[str]:
    orders: defaultdict[int, str] = defaultdict(str)
    for column, (_, key) in enumerate(_COLUMNS.values()):
        for place, index in enumerate(sorted(range(len(rows)), key=lambda i: key(rows[i]))):
            orders[index] += f"--{column}:{place};"
    groups, blocks = defaultdict(list), {_block(row.module) for row in rows}
    for index, row in enumerate(rows):
        block = row.module if row.module in blocks else _block(row.module)
        groups[block + ", backward" * (row.phase == "backward")].append(index)

    def heading(name: object, text: str) -> str:
        radio = f'<input type="radio" name="by" id="by-{name}"{" checked" * (name == "row")}>'
        return f"<th><label>{radio}{text}</label></th>"

    parts = ['<h2>Rows</h2><table id="rows"><thead><tr>', heading("row", "row")]
    parts += [*(heading(*column) for column in enumerate(_COLUMNS)), "</tr></thead>"]
    for name, members in groups.items():
        is_bad = any(rows[index].culprit for index in members)
        fold = f'<input type="checkbox"{" checked" * (len(rows) > _UNFOLDED and not is_bad)}>'
        worst = min((rows[index].own_error for index in members), key=_worst_first)
        count = f"{len(members)} row{'s' * (len(members) > 1)}"
        parts.append(
            f'<tbody><tr class="group{" bad" * is_bad}"><th><label>{fold}{escape(name)} <span'
            f' class="faint">&emsp;{count}, own error up to {worst:.1e}</span></label></th></tr>'
        )
        for index in members:
            row = rows[index]
            *cells, code = (escape(text(row)) for text, _ in _COLUMNS.values())
            parts.append(
                f'<tr id="row{index}" class="{"bad" * row.culprit}" style="{orders[index]}"'
                f' title="{escape(row.detail)}"><td>{index}{" ◆" * row.culprit}</td>'
                + "".join(f"<td>{cell}</td>" for cell in cells)
                + f"<td><code>{code}</code></td></tr>"
            )
        parts.append("</tbody>")
    return [*parts, "</table>"]


def _block(module: str) -> str:
    """`layers.3` for `layers.3.mlp.up`. Most leaves have one row, which is too few for a group."""
    numbered = re.match(r".*?(^|\.)\d+(\.\d+)*(?=\.)", module)
    return numbered[0] if numbered else module.rpartition(".")[0] or "the model"
