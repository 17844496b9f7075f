"""Callbacks that are attached to a user's module, and must not get into a pickle of it."""

import functools
import sys
from collections.abc import Callable
from typing import Any


class Callback:
    """Calls `function`. Pickled, it becomes a no-op that loads without this package."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> None:
        self.function(*args)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Callback":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # sys.audit is a function of the standard library that takes anything and returns None.
        return functools.partial, (sys.audit, "torch.fx.unused_hook")
