"""A check for eager code: is each element of a tensor in a range? On a GPU it is one kernel."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from .._ir.encoding import encode
from .._ir.site import Site
from .._runtime import Graph, mark, record, threads
from .._runtime.deferred_block import current_block
from .._runtime.failure import Failure
from .._runtime.guard import this_thread
from .cause import Index, unravel
from .floats import first_true, widened
from .rules import Range

MakeError = Callable[[Index, Any], BaseException]
"""Is given the first element outside the range, and its value."""
Kernel = Callable[[torch.Tensor], Any]
"""Launches a check, given the record for its failure."""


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
        from . import range_kernel

        harmless = _on_gpu(
            partial(range_kernel.check, limits), check, x.device, x.is_floating_point()
        )
        # A probability keeps its gradient.
        return x.where(harmless == x, harmless) if x.requires_grad else harmless
    if not (outside := limits.outside()).any():
        return x
    flat = first_true(outside)
    values = {"value": x.flatten()[flat].item()}
    failure = Failure(_site(x.is_floating_point()), (flat,), values, call=check)
    if block := current_block():
        block.settle()
    if not (block and block.holds):
        raise failure.error()
    block.hold(failure, ())
    return x.masked_fill(outside, limits.safe)


def require_finite(tensors: list[torch.Tensor], make_error: MakeError) -> None:
    """They have one device and dtype. The error's index is the number of the first bad one."""
    is_cuda = tensors[0].is_cuda
    if is_cuda and not threads.capturing():  # A replay could not read the kernel's table.
        from . import finite_kernel

        check = _Check(torch.Size([len(tensors)]), make_error)
        _on_gpu(partial(finite_kernel.check, tensors), check, tensors[0].device, is_float=False)
    # A sum is the CPU's fastest pass, but may overflow.
    elif is_cuda or not math.isfinite(sum(widened(x).sum().item() for x in tensors)):
        filled = [widened(x) if x.numel() else x.new_zeros(1) for x in tensors]
        is_bad = ~torch.stack(torch._foreach_norm(filled, math.inf)).isfinite()
        require(Range(is_bad.long(), 0, 0, 0), make_error)


def _on_gpu(kernel: Kernel, check: _Check, device: torch.device, is_float: bool) -> Any:
    _thread.check = check
    try:
        return _launcher(device, is_float)([kernel])
    finally:
        _thread.check = None


@cache
def _launcher(device: torch.device, is_float: bool) -> Callable[[list[Kernel]], Any]:
    from . import range_kernel

    def launch(args: list[Kernel]) -> Any:
        words = record()
        with torch.cuda._DeviceGuard(device.index):
            result = args[0](words)
            mark(True)
            if this_thread.running.reports:
                range_kernel.report(words)
        return result

    graph = Graph([encode(_site(is_float))], lambda: _thread.check, str(device), rehearsal=False)
    return graph.guard(launch)
