"""After a check has failed, run its frame again in plain Python.

The failed graph changed nothing, so this run makes eager's changes, raises eager's exception, and
runs eager's `finally` and `__exit__`.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import CodeType, FunctionType
from typing import Any

from torch._dynamo import eval_frame

_lock = threading.Lock()


def argument_names(code: CodeType) -> tuple[str, ...]:
    stars = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars]


def run_again(
    code: CodeType, scope: dict[str, Any], values: Sequence[Any], block: AbstractContextManager[Any]
) -> object:
    """`values` are those of the frame's `argument_names`, and then the cells of its closure."""
    names = argument_names(code)
    positional, named = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    args = [*values[:positional], *(values[named] if code.co_flags & inspect.CO_VARARGS else ())]
    kwargs = dict(zip(names[positional:named], values[positional:named], strict=True))
    kwargs |= values[len(names) - 1] if code.co_flags & inspect.CO_VARKEYWORDS else {}
    function = FunctionType(code, scope, closure=tuple(values[len(names) :]))
    # Dynamo inlined any `torch.compile` inside the frame. Here it would compile by itself.
    with WithoutDynamo(), block:
        return function(*args, **kwargs)


class WithoutDynamo:
    """This is no `contextmanager`, which would assign to the attributes of a frozen exception."""

    def __enter__(self) -> None:
        torch_state: Any = eval_frame
        with _lock:
            if not isinstance(stance := torch_state._stance, _Stance):
                stance = torch_state._stance = _Stance(stance)
            stance.threads.append(threading.get_ident())
        self._stance = stance

    def __exit__(self, *error: object) -> None:
        torch_state: Any = eval_frame
        with _lock:
            self._stance.threads.remove(threading.get_ident())
            if not self._stance.threads and torch_state._stance is self._stance:
                torch_state._stance = self._stance.outer


class _Stance:
    """`torch.compiler.set_stance("force_eager")` for some threads. torch's is for all of them."""

    def __init__(self, outer: object) -> None:
        self.outer = outer
        self.threads: list[int] = []

    def __getattr__(self, name: str) -> object:
        is_eager = name == "stance" and threading.get_ident() in self.threads
        return "force_eager" if is_eager else getattr(self.outer, name)
