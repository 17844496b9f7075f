"""Inside `checked()`, test the indices and probabilities of eager ops, in torch's dispatcher.

A guard comes before autograd, so backward uses the harmless index too. Other ops pay nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

from .._error import DeviceAssertionError
from .._install.patches import Patches
from .._ir.place import Place
from .._ir.site import Site
from .._runtime import threads
from .._runtime.failure import Failure
from . import modules, rules, watcher
from .calls import this_thread
from .cause import Cause, Index
from .diagnosis import diagnose, error_for
from .range_check import require

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _guarded_ops() -> Iterator[OpOverload]:
    for name in sorted({*rules.INDEXING, *rules.PROBABILITIES}):
        for packet in filter(None, (getattr(torch.ops.aten, n, None) for n in (name, f"{name}_"))):
            for op in (getattr(packet, overload) for overload in packet.overloads()):
                if torch._C._dispatch_has_kernel(op.name()) and not op._can_decompose():
                    yield op


def install(patches: Patches) -> None:
    library = torch.library.Library("aten", "IMPL")
    ops = list(_guarded_ops())
    # The Python dispatcher, which tracing uses, remembers which keys have a kernel. With one of
    # ours there after it is gone, an op would be traced with no gradient.
    for op in ops:
        patches.on_undo(op._dispatch_cache.clear)
    patches.on_undo(library._destroy)
    for op in ops:
        for key in ("AutogradCPU", "AutogradCUDA"):
            original = torch.library.get_kernel(op, key).call_boxed
            library.impl(op, partial(_guard, op, original), key, with_keyset=True)
        library.impl(op, partial(_in_inference_mode, op), "BackendSelect", with_keyset=True)


@threads.untraced
def _in_inference_mode(op: OpOverload, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """That skips autograd's keys. This key comes later, and is never skipped."""
    keys = keys.remove(DispatchKey.BackendSelect)
    if torch.is_inference_mode_enabled():
        return _guard(op, op.redispatch, keys, *args, **kwargs)
    return op.redispatch(keys, *args, **kwargs)


@threads.untraced
def _guard(op: OpOverload, original: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    name = rules.family(op)
    active = watcher.current()
    kind = "index" if name in rules.INDEXING else "probability"
    if active is None or kind not in active.selection.checks or not watcher.is_plain_eager():
        return original(keys, *args, **kwargs)
    # The CPU's kernels raise by themselves, and so need a look only if they do.
    if not (keys.has(DispatchKey.CUDA) or op._schema.is_mutable):
        try:
            return original(keys, *args, **kwargs)
        except (IndexError, RuntimeError):
            found = [*_ranges(op, args, kwargs), *_row_totals(name, args[0])]
            if not any(limits.outside().any() for limits in found):
                raise
    if not active.covers(module := next(modules.running(), None)):
        return original(keys, *args, **kwargs)
    is_training = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args)
    with active.place_of(is_training):
        where = modules.users_line(), module, this_thread.call, active.step
        for limits in _ranges(op, args, kwargs):
            harmless = require(limits, partial(_error, name, limits.high, *where))
            args = _replaced(args, limits.tensor, harmless)
            kwargs = {key: harmless if x is limits.tensor else x for key, x in kwargs.items()}
        for limits in _row_totals(name, args[0]):
            is_kept = require(limits, partial(_error, name, limits.high, *where)) == limits.tensor
            args = args[0].where(is_kept[..., None], 1), *args[1:]
    return original(keys, *args, **kwargs)


def _replaced(x: Any, old: torch.Tensor, new: torch.Tensor) -> Any:
    if type(x) in (list, tuple):
        return type(x)([_replaced(item, old, new) for item in x])
    return new if x is old else x


def _row_totals(name: str, x: torch.Tensor) -> list[rules.Range]:
    """For each row of `multinomial`, whether it has anything to draw."""
    is_valid = name == "multinomial" and type(x) in _PLAIN and x.is_floating_point() and x.ndim
    return [rules.Range(x.any(-1).long(), 1, 1, 1)] if is_valid and x.numel() else []


def _ranges(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[rules.Range]:
    found = rules.ranges(op, args, kwargs)
    return [r for r in found if type(r.tensor) in _PLAIN]


def _error(
    name: str, high: Any, line: Any, module: Any, call: Any, step: Any, index: Index, value: Any
) -> BaseException:
    root = call.root if call else step.root
    place = replace(line or Place(), module=modules.paths(root).get(module) or None)
    if name in rules.INDEXING:
        message, values = rules.BAD_INDEX.format(rules.in_users_words(name)), {"index": value}
        values["size"] = high + 1
    elif isinstance(value, int):
        message, values = rules.NO_WEIGHT, {}
    else:
        message, values = rules.bad_probability(name), {"value": value}
    failure = Failure(Site((message,), place, values=dict.fromkeys(values, "")), index, values)
    found: Cause | str | None = None
    if value != value and (calls := [call] if call else step.last_calls()):
        found = diagnose(calls, in_backward=False, counts_infinity=False)
    error = error_for(failure, found) if isinstance(found, Cause) else failure.error()
    if name in rules.INDEXING:
        error.__class__ = _AlsoAnIndexError
    return step.failed(error, found, call)


class _AlsoAnIndexError(DeviceAssertionError, IndexError):
    """Eager's error on the CPU is an `IndexError`, which the program may catch."""

    __module__ = DeviceAssertionError.__module__
    __qualname__ = DeviceAssertionError.__qualname__

    def __reduce__(self) -> Any:
        return DeviceAssertionError, self.args, vars(self)


_AlsoAnIndexError.__name__ = DeviceAssertionError.__name__
