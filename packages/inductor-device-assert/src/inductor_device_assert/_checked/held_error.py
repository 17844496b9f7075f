"""Graph breaks cut a call into several graphs, and the next may discard a NaN that leaves one.

So its error is held, and raised only if a later graph or the call's result has a NaN too.
"""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch

from .._error import DeviceAssertionError
from .._runtime.failure import Explain, Failure

KINDS = {"nan": ("a NaN", torch.isnan), "inf": ("an infinity", torch.isinf)}

_FAILURE = "_failed_check"


@dataclass(frozen=True)
class NanFailure(Failure):
    """The fields are those of `diagnosis.Watch`."""

    crosses: tuple[str, ...] = ()
    inherited: bool = False

    def error(self, explain: Explain | None = None) -> BaseException:
        error = super().error(explain)
        if self.crosses or self.inherited:
            vars(error)[_FAILURE] = self
        return error


class _Thread(threading.local):
    held: list[Any] | None = None
    """During a call: nothing yet, or an error and the kinds of value that would confirm it."""


_thread = _Thread()


def whole(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: object, **kwargs: object) -> Any:
        if _thread.held is not None:
            return compiled(*args, **kwargs)
        held: list[Any] = []
        _thread.held = held
        try:
            result = compiled(*args, **kwargs)
            if not held or not any(KINDS[k][1](x).any() for x in _floats(result) for k in held[1]):
                return result
            del result  # CUDA graphs would take outputs held by the traceback for live ones.
        except DeviceAssertionError as error:
            if not (held and (failure := vars(error).get(_FAILURE)) and failure.inherited):
                raise
        finally:
            _thread.held = None
        raise held.pop(0)

    return call


def hold(error: BaseException) -> bool:
    """Take over the error if it can wait for the end of the call."""
    held, failure = _thread.held, vars(error).get(_FAILURE)
    if held is None or failure is None or not failure.crosses:
        return False
    if not (held and failure.inherited):
        held[:] = error, failure.crosses
    return True


def _floats(result: object) -> Iterator[torch.Tensor]:
    """The floating-point values that a result holds, in containers and objects of any kind."""
    seen, unvisited = {}, [result]
    while unvisited:
        if id(item := unvisited.pop()) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, torch.Tensor):
            if item.is_floating_point():
                yield item
        elif isinstance(item, float) or _is_numpy_float(item):
            yield torch.tensor(item, dtype=torch.float64, device="cpu")
        elif not isinstance(item, (type, ModuleType, FunctionType, torch.nn.Module)):
            unvisited += gc.get_referents(item)


def _is_numpy_float(item: object) -> bool:
    return type(item).__module__ == "numpy" and getattr(item, "dtype", None) in ("f2", "f4", "f8")
