"""The text of a runtime assert."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypedDict

from ._origin import Origin, base_name
from ._plain import plain

# The line that torch writes. It stays in the message, for code that looks for it.
_STOCK_LINE = re.compile(r"Runtime assertion failed for expression (.*) on node '.*'")
PLACE = "\n  at "

#: A text in which values stand between strings. Generated code joins them when a check fails.
Pieces = list[Any]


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
    headline = text.rsplit(PLACE, 1)[0]
    return headline if headline and not _STOCK_LINE.fullmatch(headline) else None


def describe(place: Origin) -> str:
    """The place in full. This is for an error that is being raised, and is never saved."""
    lines = [f"{PLACE}{place}"]
    if place.source:
        lines.append(f"    {place.source}")
    if place.annotation:
        lines.append(f"  annotation: {plain(place.annotation)!r}")
    return "\n".join(lines)


def describe_briefly(place: Origin) -> str:
    """A message is shipped with the program, so folders and source text stay in `stack_trace`."""
    return describe(replace(place, filename=base_name(place.filename), source=""))


def with_source(text: str, place: Origin) -> str:
    """Put the full path and the source line into the `text` that `compose` wrote."""
    brief = describe_briefly(replace(place, annotation={}))
    before, found, after = f"{text}\n".rpartition(f"{brief}\n")
    if not found or after.startswith("    "):  # Version 0.1 saved the source line in the text.
        return text
    return f"{before}{describe(replace(place, annotation={}))}\n{after}"[:-1]


def compose(text: str, check: Check, place: Origin) -> str:
    """Rewrite an assert's `text`, which may be torch's, the user's, or an earlier result."""
    stock = match[0] if (match := _STOCK_LINE.search(text)) else None
    headline = check.get("message") or headline_of(text)
    composed = (headline or stock or "Runtime assertion failed") + describe_briefly(place)
    if headline and stock:
        composed += f"\n  {stock}"
    # FX deletes any line of generated code that holds this marker, and the assert with it.
    return composed.replace("# COUNTER", "#\N{NO-BREAK SPACE}COUNTER")


def legend(check: Check) -> str:
    """A line that says which symbols the user's variables are."""
    variables = ", ".join(f"{name} is {expr}" for name, expr in check.get("variables", {}).items())
    return variables and f"\n  where {variables}"


def substitute(message: str, values: Mapping[str, Any]) -> Pieces:
    """Put `values` in the place of their names, which are symbols or expressions of them."""
    if not values:
        return [message]
    names = "|".join(map(re.escape, sorted(values, key=len, reverse=True)))
    parts = re.split(rf"(?<!\w)({names})(?!\w)", message)
    return [values[part] if i % 2 else part for i, part in enumerate(parts)]


def with_values(
    text: str,
    check: Check,
    operands: Mapping[str, tuple[str, Any]],
    can_show: Callable[[Any], bool] = lambda value: not value.free_symbols,
) -> Pieces:
    """Add the values of a failed check. `operands` has a label and a value for each symbol."""
    import sympy

    then, now = check.get("symbols", []), sorted(operands, key=symbol_order)
    # The names of input sizes have no order, so two of them can't be followed through a renaming.
    sizes = [name for name in then if name.startswith("s")]
    if len(then) != len(now) or (len(sizes) > 1 and not set(sizes) <= set(now)):
        check, then = {}, now
    found = {old: operands[new] for old, new in zip(then, now, strict=True)}
    values = {symbol: value for symbol, (_, value) in found.items() if value is not None}
    variables, named, known = check.get("variables", {}), {}, dict(values)
    for name, expr in variables.items():
        if expr in values:
            named[name] = values[expr]
        elif can_show(value := sympy.sympify(expr).subs(values, simultaneous=True)):
            named[name] = known[expr] = value
    named |= {found[s][0]: value for s, value in values.items() if s not in variables.values()}
    message = check.get("message", "")
    pieces: Pieces = [text]
    if check.get("symbolic") and text.startswith(message):
        pieces = [*substitute(message, known), text[len(message) :]]
    for i, (name, value) in enumerate(named.items()):
        pieces += [", " if i else "\n  ", f"{name} = ", value]
    return pieces
