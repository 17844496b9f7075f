"""Changes to torch that can be undone, and that are made only to a function that is as expected."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def parameters(function: Function) -> list[str]:
    """The names, with `*` for `*args` or the bare star, and `**` for `**kwargs`."""
    names: list[str] = []
    for parameter in inspect.signature(function, follow_wrapped=False).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in names:
            names.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}
        names.append(stars.get(parameter.kind, parameter.name))  # type: ignore[call-overload]
    return names


def check_signature(function: Function, expected: str) -> None:
    """A name that ends in `?` may be absent. A wrapper that passes everything on always fits."""
    inner = getattr(function, "__wrapped__", None)
    if inner is not None:
        check_signature(inner, expected)
        if not inspect.isfunction(function):  # A cache written in C has no signature of its own.
            return
    found = parameters(function)
    wanted = [
        name.rstrip("?") for name in expected.split() if name[-1] != "?" or name[:-1] in found
    ]
    passes_on = found[-2:] == ["*", "**"] and (inner or found[:-2] == wanted[: len(found) - 2])
    if found != wanted and not passes_on:
        raise TypeError(f"its parameters are {' '.join(found)!r}, not {expected!r}")


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._active = True

    def wrap(self, owner: object, name: str, wrapper: Function) -> None:
        """Send calls of `owner.name(...)` to `wrapper(original, ...)`."""
        original = getattr(owner, name)
        own = vars(owner).get(name)
        patched: Any = self._around(original, wrapper)
        if isinstance(own, (staticmethod, classmethod)):
            patched = staticmethod(patched)
        setattr(owner, name, patched)

        def undo() -> None:
            if vars(owner).get(name) is patched:
                delattr(owner, name) if own is None else setattr(owner, name, own)

        self.on_undo(undo)

    def wrap_item(self, table: list[Any], key: int, wrapper: Function) -> None:
        """Send calls of `table[key](...)` to `wrapper(original, ...)`."""
        original = table[key]
        patched = table[key] = self._around(original, wrapper)
        self.on_undo(lambda: table[key] is patched and table.__setitem__(key, original))

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def undo(self) -> None:
        self._active = False
        while self._undo:
            self._undo.pop()()

    def _around(self, original: Function, wrapper: Function) -> Function:
        # Once someone else has wrapped this, it can't be taken out, so it steps aside.
        @functools.wraps(original)
        def patched(*args: object, **kwargs: object) -> object:
            if self._active:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        return patched
