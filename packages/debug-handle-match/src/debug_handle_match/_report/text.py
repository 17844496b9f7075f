"""A report as text for a terminal."""

from collections import Counter
from collections.abc import Sequence

from .findings import Findings, Row

_SHOWN = 3
_STAGES = {
    "export": "torch.export",
    "dynamo": "Dynamo",
    "aot_autograd": "AOTAutograd",
    "decomposition": "a decomposition",
    "inductor_pass": "an Inductor pass",
    "codegen": "Inductor's lowering or code generation",
}
HEADINGS = ("nodes", "own error", "SQNR dB", "error", "source")


def render(report: Findings, limit: int | None) -> str:
    lines = [headline(report), *remarks(report)]
    for row in report.culprits[:_SHOWN]:
        lines += ["", *describe(row)]
    worst_first = sorted(report.ranked, key=lambda row: not row.culprit)
    rows = report.rows if limit is None else worst_first[:limit]
    table = [("", *HEADINGS), *(("!" * row.culprit, *cells(row)) for row in rows)]
    lines += ["", *aligned(table, "<<>>><")]
    if len(rows) < len(report.rows):
        lines.append(f"and {_count(len(report.rows) - len(rows), 'more row')}")
    for reason, count in Counter(entry.reason for entry in report.unmatched).most_common(limit):
        lines.append(f"{count} unmatched: {reason}")
    return "\n".join(map(printable, lines))


def aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """`sides` has a "<" or a ">" for each column."""
    table = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(sides, widths, strict=True)]
    return ["  ".join(map(format, line, formats)).rstrip() for line in table]


def headline(report: Findings) -> str:
    verdict = _count(len(report.culprits), "culprit") if report.culprits else "No culprit"
    line = f"{verdict} in {_count(len(report.rows), 'row')} on {report.backend}."
    if report.output_error is None:
        return line
    return f"{line} The error against eager is {report.output_error:.2g}."


def remarks(report: Findings) -> list[str]:
    lines = list(report.notes)
    if report.float64_errors:
        eager, theirs = report.float64_errors
        # Two right runs differ by chance, in either direction.
        verdict = (
            "further from it than eager"
            if theirs > 1.25 * eager
            else "no further from it than eager"
        )
        lines.append(
            f"Against a float64 run, the error is {theirs:.2g} and eager's is {eager:.2g}:"
            f" {report.backend} is {verdict}."
        )
    return lines + [f"Not checked: {line}" for line in report.unchecked]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def describe(row: Row) -> list[str]:
    phase = " in backward" * (row.phase == "backward")
    lines = [f"{label(row)} ({row.op}) is wrong{phase}: own error {row.own_error:.2g}"]
    for where in row.places[:_SHOWN]:
        path = f"{where.filename}:{where.lineno}" if where.filename else "an unknown line"
        lines.append(f"  at {path}" + (f" in {where.module}" if where.module else ""))
        if where.code:
            lines.append(f"    {where.code}")
        if where.annotation:
            lines.append(f"    annotation: {where.annotation}")
    if len(row.places) > _SHOWN:
        lines.append(f"  and {_count(len(row.places) - _SHOWN, 'more line')}")
    stage = [f"  the fault enters in {_STAGES.get(row.stage, row.stage)}"] if row.stage else []
    return [*lines, f"  {row.detail}", *stage]


def cells(row: Row) -> tuple[str, ...]:
    return label(row), f"{row.own_error:.1e}", f"{row.sqnr:.1f}", f"{row.error:.1e}", str(row.place)


def label(row: Row) -> str:
    if len(row.nodes) > _SHOWN:
        return f"{row.nodes[0]} .. {row.nodes[-1]} ({len(row.nodes)})"
    return ", ".join(row.nodes)


def printable(text: str) -> str:
    """Names and source lines come from files, and must not drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
