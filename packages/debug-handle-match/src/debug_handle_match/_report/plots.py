"""The page's two plots, as inline SVG."""

import math
from collections.abc import Sequence
from html import escape as _escape

from .findings import KINDS, Layer, Row
from .text import label, printable

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 1280, 300, 64, 12, 34
_BARS, _LINE, _NAMES = 20, 22, 440


def escape(text: str) -> str:
    return _escape(printable(text))


def errors(rows: tuple[Row, ...]) -> str:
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
        tip = escape(f"{label(row)}: own error {row.own_error:.1e}, {row.place}")
        parts.append(f'<a href="#row{index}"><title>{tip}</title>{mark}</a>')
    return "\n".join([*parts, "</svg>"])


def costs(layers: Sequence[Layer]) -> str:
    """A bar for each of the costliest layers: the output's error with only that one quantized."""
    shown = [(layer, 10 ** (-max(layer.sqnr, -200) / 20)) for layer in layers[:_BARS]]
    scale = (_WIDTH - _NAMES - 150) / (max(error for _, error in shown) or 1)
    summary = "What each layer costs the output, by the kind of error"
    parts = [f'<svg viewBox="0 0 {_WIDTH} {_LINE * len(shown)}" role="img" aria-label="{summary}">']
    for index, (layer, error) in enumerate(shown):
        x, y = float(_NAMES), index * _LINE
        name = " in ".join(filter(None, (layer.name, layer.place.module[-40:])))
        tip = escape(f"{layer.place}. To undo it, leave in float: {', '.join(layer.nodes)}")
        parts.append(f'<g><title>{tip}</title><text x="{x - 8}" y="{y + 15}" text-anchor="end">')
        parts.append(f"{escape(name)}</text>")
        for kind in KINDS:
            width = error * scale * getattr(layer, kind)
            box = f'x="{x:.1f}" y="{y + 3}" width="{width:.1f}" height="{_LINE - 6}"'
            parts.append(f'<rect class="{kind}" {box}/>')
            x += width
        about = "" if layer.is_measured else "~"
        parts.append(f'<text x="{x + 6:.1f}" y="{y + 15}">{about}{error:.1%}, {layer.sqnr:.1f} dB')
        parts.append("</text></g>")
    return "\n".join([*parts, "</svg>"])
