"""The text of a runtime assert."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypedDict

from ._origin import Origin, base_name
from ._plain import plain

# The line that torch writes. It stays in the message, for code that looks for it.
_STOCK_LINE = re.compile(r"Runtime assertion failed for expression (.*) on node '.*'")
_PLACE = "\n  at "


class Check(TypedDict, total=False):
    """What is known about a check beyond its place. Plain data, so that it can be saved."""

    message: str
    #: Whether the message was formatted while tracing, with symbols standing for values.
    symbolic: bool
    #: The symbols of the condition at that time, in `symbol_order`.
    symbols: list[str]
    #: The user's names for them, or for expressions of them: {"n": "u0", "end": "u0 + 4"}.
    variables: dict[str, str]


def symbol_order(name: str) -> tuple[bool, int, str]:
    """Retracing may rename symbols, but it makes the data-dependent ones in the same order."""
    return not name.startswith("s"), len(name), name


def condition_of(text: str) -> str | None:
    """The asserted expression, as torch printed it."""
    match = _STOCK_LINE.search(text)
    return match[1] if match else None


def headline_of(text: str) -> str | None:
    """The user's own part of an assert's text."""
    headline = text.rsplit(_PLACE, 1)[0]
    return headline if headline and not _STOCK_LINE.fullmatch(headline) else None


def describe(place: Origin) -> str:
    """The place in full. This is for an error that is being raised, and is never saved."""
    lines = [f"{_PLACE}{place}"]
    if place.source:
        lines.append(f"    {place.source}")
    if place.annotation:
        lines.append(f"  annotation: {plain(place.annotation)!r}")
    return "\n".join(lines)


def _describe_briefly(place: Origin) -> str:
    """A message is shipped with the program, so folders and source text stay in `stack_trace`."""
    return describe(replace(place, filename=base_name(place.filename), source=""))


def with_source(text: str, place: Origin) -> str:
    """Put the full path and the source line into the `text` that `compose` wrote."""
    brief = _describe_briefly(replace(place, annotation={}))
    before, found, after = f"{text}\n".rpartition(f"{brief}\n")
    if not found or after.startswith("    "):  # Version 0.1 saved the source line in the text.
        return text
    return f"{before}{describe(replace(place, annotation={}))}\n{after}"[:-1]


def compose(text: str, check: Check, place: Origin) -> str:
    """Rewrite an assert's `text`, which may be torch's, the user's, or an earlier result."""
    stock = match[0] if (match := _STOCK_LINE.search(text)) else None
    headline = check.get("message") or headline_of(text)
    composed = (headline or stock or "Runtime assertion failed") + _describe_briefly(place)
    if headline and stock:
        composed += f"\n  {stock}"
    # FX deletes any line of generated code that holds this marker, and the assert with it.
    return composed.replace("# COUNTER", "#\N{NO-BREAK SPACE}COUNTER")


def with_values(text: str, check: Check, values: Mapping[str, Any], rest: Mapping[str, Any]) -> str:
    """Add the values of a failed run: `values` by the check's symbols, `rest` by any other name."""
    import sympy

    named, known = {}, dict(values)
    for name, expression in check.get("variables", {}).items():
        parsed = sympy.sympify(expression)
        value = values.get(expression, parsed.subs(values))
        if not getattr(value, "free_symbols", None):
            named[name] = known[expression] = value
    message = check.get("message", "")
    if known and check.get("symbolic") and text.startswith(message):
        longest_first = sorted(known, key=len, reverse=True)
        pattern = rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)"
        text = re.sub(pattern, lambda found: str(known[found[0]]), message) + text[len(message) :]
    shown = ", ".join(f"{name} = {value}" for name, value in {**named, **rest}.items())
    return f"{text}\n  {shown}" if shown else text
