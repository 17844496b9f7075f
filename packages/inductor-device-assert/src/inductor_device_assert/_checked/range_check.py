"""A check for eager code: is each element of a tensor in a range? On a GPU it is one kernel."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from .._ir.encoding import encode
from .._ir.site import Site
from .._runtime import Graph, mark, record
from .._runtime.deferred_block import current_block
from .._runtime.failure import Failure
from .._runtime.guard import this_thread
from .cause import Index, unravel
from .rules import Range

MakeError = Callable[[Index, Any], BaseException]
"""Is given the first element outside the range, and its value."""


class _Check:
    """A `_runtime.failure.Call`."""

    may_overflow = False

    def __init__(self, shape: torch.Size, make_error: MakeError) -> None:
        self._shape, self._make_error = shape, make_error

    def holds(self, failure: Failure) -> bool:
        return False

    def error(self, failure: Failure) -> BaseException:
        assert failure.index and failure.values
        return self._make_error(unravel(failure.index[0], self._shape), failure.values["value"])


class _Thread(threading.local):
    check: _Check | None = None


_thread = _Thread()


def _site(is_float: bool) -> Site:
    values = {"value": "float64" if is_float else "int64"}
    return Site(("{value} is out of range",), values=values, shape=(None,), automatic="operand")


def require(limits: Range, make_error: MakeError) -> torch.Tensor:
    """Returns the tensor with its bad elements made harmless, if the caller is to go on."""
    x, check = limits.tensor, _Check(limits.tensor.shape, make_error)
    if x.is_cuda and x.numel():
        _thread.check = check
        try:
            harmless = _launcher(x.device, x.is_floating_point())([limits])
        finally:
            _thread.check = None
        # A probability keeps its gradient.
        return x.where(harmless == x, harmless) if x.requires_grad else harmless
    if not (outside := limits.outside()).any():
        return x
    flat = int(outside.flatten().to(torch.uint8).argmax())
    values = {"value": x.flatten()[flat].item()}
    failure = Failure(_site(x.is_floating_point()), (flat,), values, call=check)
    if block := current_block():
        block.settle()
    if not (block and block.holds):
        raise failure.error()
    block.hold(failure, ())
    return x.masked_fill(outside, limits.safe)


@functools.cache
def _launcher(device: torch.device, is_float: bool) -> Callable[[list[Any]], torch.Tensor]:
    from . import range_kernel

    def launch(args: list[Any]) -> torch.Tensor:
        limits: Range = args[0]
        x = limits.tensor.contiguous()
        harmless, words = torch.empty_like(x), record()
        with torch.cuda._DeviceGuard(device.index):
            range_kernel.check(x, harmless, words, limits)
            mark(True)
            if this_thread.running.reports:
                range_kernel.report(words)
        return harmless

    graph = Graph([encode(_site(is_float))], lambda: _thread.check, str(device), rehearsal=False)
    return graph.guard(launch)
