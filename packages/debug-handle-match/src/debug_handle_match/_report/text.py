"""A report as text for a terminal."""

from collections import Counter

from .findings import Findings, Row

_SHOWN = 3
HEADINGS = ("nodes", "own error", "SQNR dB", "error", "source")


def render(report: Findings, limit: int | None) -> str:
    lines = [headline(report), *report.notes]
    for row in report.culprits[:_SHOWN]:
        lines += ["", *describe(row)]
    worst_first = sorted(report.ranked, key=lambda row: not row.culprit)
    rows = report.rows if limit is None else worst_first[:limit]
    table = [("", *HEADINGS), *(("!" * row.culprit, *map(printable, cells(row))) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines.append("")
    formats = [f"{side}{width}" for side, width in zip("<<>>><", widths, strict=True)]
    lines += ["  ".join(map(format, line, formats)).rstrip() for line in table]
    if len(rows) < len(report.rows):
        lines.append(f"and {_count(len(report.rows) - len(rows), 'more row')}")
    for reason, count in Counter(entry.reason for entry in report.unmatched).most_common(limit):
        lines.append(f"{count} unmatched: {reason}")
    return "\n".join(map(printable, lines))


def headline(report: Findings) -> str:
    verdict = _count(len(report.culprits), "culprit") if report.culprits else "No culprit"
    return f"{verdict} in {_count(len(report.rows), 'row')} on {report.backend}."


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def describe(row: Row) -> list[str]:
    lines = [f"{label(row)} ({row.op}) is wrong: own error {row.own_error:.2g}"]
    for where in row.places[:_SHOWN]:
        path = f"{where.filename}:{where.lineno}" if where.filename else "an unknown line"
        lines.append(f"  at {path}" + (f" in {where.module}" if where.module else ""))
        if where.code:
            lines.append(f"    {where.code}")
        if where.annotation:
            lines.append(f"    annotation: {where.annotation}")
    if len(row.places) > _SHOWN:
        lines.append(f"  and {_count(len(row.places) - _SHOWN, 'more line')}")
    return [*lines, f"  {row.detail}"]


def cells(row: Row) -> tuple[str, ...]:
    return label(row), f"{row.own_error:.1e}", f"{row.sqnr:.1f}", f"{row.error:.1e}", str(row.place)


def label(row: Row) -> str:
    if len(row.nodes) > _SHOWN:
        return f"{row.nodes[0]} .. {row.nodes[-1]} ({len(row.nodes)})"
    return ", ".join(row.nodes)


def printable(text: str) -> str:
    """Names and source lines come from files, and must not drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
