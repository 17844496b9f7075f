"""Changes to torch that can be undone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._active = True

    def wrap(self, owner: Any, name: str, wrapper: Function) -> None:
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

    def wrap_item(self, table: Any, key: Any, wrapper: Function) -> None:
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
        def patched(*args: Any, **kwargs: Any) -> Any:
            if self._active:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        return patched
