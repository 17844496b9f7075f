"""Graph breaks cut a call into several graphs, and the next may discard a NaN that leaves one.

So its failure is held, and raised only if a later graph or the call's result has a NaN too.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch

from .._runtime.failure import Failure
from .floats import is_finite, is_inexact, widened


class _Thread(threading.local):
    held: list[tuple[Failure, bool]] | None = None
    """During a call: each failure, and whether an infinity in the result would confirm it."""


_thread = _Thread()


def whole(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: object, **kwargs: object) -> Any:
        if _thread.held is not None:
            return compiled(*args, **kwargs)
        held = _thread.held = []
        try:
            result = compiled(*args, **kwargs)
            if not held or not _is_confirmed(result, held[-1][1]):
                return result
            del result  # CUDA graphs would take outputs held by the traceback for live ones.
            raise held.pop()[0].error()
        finally:
            _thread.held = None
            held.clear()

    return call


def hold(failure: Failure, counts_infinity: bool) -> bool:
    """Take over the failure if it can wait for the end of the call."""
    if _thread.held is not None:
        _thread.held.append((failure, counts_infinity))
    return _thread.held is not None


def earlier() -> Failure | None:
    """The last one that is held, which is to blame if a later graph's input was bad."""
    return _thread.held.pop()[0] if _thread.held else None


def _is_confirmed(result: object, counts_infinity: bool) -> bool:
    floats = list(_floats(result))
    floats = [x for x in floats if x.requires_grad] or floats
    return any(not is_finite(x) if counts_infinity else widened(x).isnan().any() for x in floats)


def _floats(result: object) -> Iterator[torch.Tensor]:
    """The floating-point values that a result holds, in containers and objects of any kind."""
    seen, unvisited = {}, [result]
    while unvisited:
        if id(item := unvisited.pop()) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, torch.Tensor):
            if is_inexact(item := getattr(item, "_local_tensor", item)):
                yield item
        elif isinstance(item, float) or _is_numpy_float(item):
            yield torch.tensor(item, dtype=torch.float64, device="cpu")
        elif not isinstance(item, (type, ModuleType, FunctionType, torch.nn.Module)):
            unvisited += gc.get_referents(item)


def _is_numpy_float(item: object) -> bool:
    return type(item).__module__ == "numpy" and getattr(item, "dtype", None) in ("f2", "f4", "f8")
