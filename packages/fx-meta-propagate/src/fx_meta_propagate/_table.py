"""Plain text tables."""

from collections.abc import Sequence


def printable(text: object) -> str:
    """`text` on one line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns, with counts and percentages to the right."""
    columns = []
    for title, *values in zip(header, *rows, strict=True):
        cells = [printable(cell) for cell in (title, *values)]
        width = max(map(len, cells))
        numeric = all(isinstance(value, int) or str(value).endswith("%") for value in values)
        columns.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in cells])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))
