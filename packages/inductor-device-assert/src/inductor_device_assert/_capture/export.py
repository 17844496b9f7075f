"""Non-strict export runs the model's Python, so a branch on a tensor arrives as a call of `bool`.

The caller's bytecode tells which arm raises. The answer is the other arm, and the graph gets an
assert that it is the right one.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler as Handler
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._install.patches import Function
from .._ir.op import ASYNC, PLAIN
from .allowed import OnlyAllowedOps
from .arm import Arm
from .export_safety import may_catch, may_see_symbol, only_checks
from .flow import IS_KNOWN_PYTHON
from .frames import branch_ahead, caller, flow_of, outwards, position
from .outline import StandIns
from .public_check import check
from .scalars import is_undecided

_ELEMENTWISE: dict[Any, Any] = {
    torch.equal: torch.eq,
    torch.Tensor.equal: torch.eq,
    torch.allclose: torch.isclose,
    torch.Tensor.allclose: torch.isclose,
}


@dataclass
class _Detour:
    """In `assert a or b`, `b` is traced although eager evaluates it only if `skipped` is false."""

    frame: FrameType
    positions: set[int]
    skipped: torch.Tensor


@dataclass
class _Export:
    outer: _Export | None
    symbol_to_bool: Function
    """The `SymBool.__bool__` to put back."""
    detours: list[_Detour] = field(default_factory=list)
    owed: list[tuple[FrameType, set[int], str]] = field(default_factory=list)
    """Arms that the trace has passed over and must come back to, as `c` in `a and b or c`."""


_export: ContextVar[_Export | None] = ContextVar("export", default=None)


def enter(original: Function, handler: Handler) -> Any:
    # Every guard on a dynamic shape goes through this, so it is replaced only during an export.
    _export.set(export := _Export(_export.get(), vars(torch.SymBool)["__bool__"]))
    torch.SymBool.__bool__ = property(partial(_symbol, export.symbol_to_bool))  # type: ignore[assignment,method-assign]
    return original(handler)


def leave(original: Function, handler: Handler, *error: object) -> Any:
    if export := _export.get():
        torch.SymBool.__bool__ = export.symbol_to_bool  # type: ignore[method-assign]
        _export.set(export.outer)
    result = original(handler, *error)
    if export and export.owed and error[0] is None:
        raise NotImplementedError(
            f"non-strict export can't trace both arms of the branch at {export.owed[0][2]}. "
            "Join its conditions with & and |, or export with strict=True."
        )
    return result


def override(original: Function, handler: Handler, function: Any, args: Any, kwargs: Any) -> Any:
    """Returns the call to make instead: a function, its arguments and its keywords."""
    if not IS_KNOWN_PYTHON:
        return original(handler, function, args, kwargs)
    if function is torch.Tensor.__bool__ and _is_unknown(args[0]):
        if statically_known_true(args[0].numel() == 1) and (taken := _decide(args[0])) is not None:
            return bool, (taken,), {}
    elif function in _ELEMENTWISE and any(map(_is_unknown, args[:2])):
        if _ELEMENTWISE[function] is torch.eq and args[0].shape != args[1].shape:
            return bool, (False,), {}
        is_tested = branch_ahead(caller(), after_call=True) is not None
        if is_tested or not may_see_symbol(caller()):
            result = _ELEMENTWISE[function](*args, **kwargs).all()
            return (torch.Tensor.all if is_tested else torch.Tensor.item), (result,), {}
    function, args, kwargs = original(handler, function, args, kwargs)
    if function is torch._assert_async:
        frames = outwards(sys._getframe())
        function = function if any(f.f_code is check.__code__ for f in frames) else _assert_async
    return (partial(_harmlessly, function) if _open_detours() else function), args, kwargs


def _assert_async(*args: Any, **kwargs: Any) -> None:
    torch._assert_async(*args, **kwargs)
    if mode := get_proxy_mode():
        node = next(iter(reversed(mode.tracer.graph.nodes)))
        if node.target in PLAIN and "torch_fn" in node.meta:
            node.meta["torch_fn"] = node.meta["torch_fn"][0], ASYNC


def _harmlessly(function: Function, *args: object, **kwargs: object) -> Any:
    with OnlyAllowedOps():
        return function(*args, **kwargs)


def _symbol(original: Any, symbol: torch.SymBool) -> Callable[[], bool]:
    is_ours = _export.get() is not None and not torch.compiler.is_dynamo_compiling()
    taken = _decide(symbol) if is_ours and IS_KNOWN_PYTHON and is_undecided(symbol) else None
    return original.__get__(symbol) if taken is None else taken.__bool__


def _is_unknown(tensor: object) -> bool:
    return isinstance(tensor, FakeTensor) and tensor.constant is None


def _open_detours() -> list[_Detour]:
    detours = export.detours if (export := _export.get()) else []
    if detours:
        running = set(outwards(sys._getframe()))
        detours[:] = [d for d in detours if d.frame in running and position(d.frame) in d.positions]
    return detours


def _decide(condition: object) -> bool | None:
    """Which way the caller's branch should go, or None if it is more than a check."""
    frame = caller()
    flow, at = flow_of(frame.f_code), branch_ahead(frame)
    if at is None or (export := _export.get()) is None:
        return None
    export.owed = [arm for arm in export.owed if not (arm[0] is frame and at in arm[1])]
    starts, raising = flow.arms(at), flow.raising_arms(at)
    if len(raising) == 1:
        ((fails_if, positions),) = raising.items()
        return (
            not fails_if if _add_check(export, frame, positions, condition, not fails_if) else None
        )
    if raising or flow.keeps_value(at) or (join := flow.join(at)) is None:
        return None
    # Only one arm can run. The one that comes first leads on to the other, or to an error.
    arms = {value: flow.settle(start, also=["POP_TOP"]) for value, start in starts.items()}
    taken = min(arms, key=lambda value: (flow.place(arms[value]) == join, arms[value]))
    if not only_checks(frame, flow.between(starts[taken], join)):
        return None
    other, skipped = flow.place(arms[not taken]), _truth(condition, not taken)
    for detour in _open_detours():
        skipped = torch.logical_and(skipped, torch.logical_not(detour.skipped))
    passed_over = flow.between(arms[not taken], join)
    export.detours.append(_Detour(frame, flow.between(starts[taken], join) - passed_over, skipped))
    if other != join:
        export.owed.append((frame, passed_over, f"{frame.f_code.co_filename}:{frame.f_lineno}"))
    return taken


def _add_check(
    export: _Export, frame: FrameType, positions: list[int], condition: object, want: bool
) -> bool:
    """Assert in place of the raising arm. Returns False if a handler could catch its error."""
    arm, make = Arm(frame.f_code, flow_of(frame.f_code), positions), StandIns(trust_numbers=True)
    values = {name: make.of(frame.f_locals.get(name)) for name in arm.locals + arm.cells}
    outline = arm.outline(make, values, frame.f_globals)
    if may_catch(frame, positions[0], outline.type):
        return False
    holds = _truth(condition, want)
    for detour in _open_detours():
        holds = torch.logical_or(holds, detour.skipped)
    detours, export.detours = export.detours, []  # A detour would refuse this op.
    torch._assert_async(holds, outline.message)
    export.detours = detours
    return True


def _truth(condition: Any, want: bool) -> torch.Tensor:
    tensor = condition if torch.is_tensor(condition) else torch.scalar_tensor(condition)
    return tensor if want else torch.logical_not(tensor)
