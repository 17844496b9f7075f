"""Judge code that non-strict export is about to run, by the values that its names have now.

Export runs the real Python, so nothing can be taken back once it has happened.
"""

from __future__ import annotations

import builtins
import dis
import inspect
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch._dynamo.bytecode_transformation import Instruction

from . import allowed
from .flow import Flow, line_of
from .frames import flow_of, outwards, position
from .handlers import Raised, catches, is_signal, is_with, may_swallow
from .outline import attribute, is_literal

_TRACERS = ("torch.", "inductor_device_assert.", "fx_meta_propagate.")
"""Their frames lie between the model's own, and are not part of the program."""
_OPAQUE = object()
_DATA = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, range, slice)


def only_checks(frame: FrameType, positions: set[int]) -> bool:
    """Whether the code can raise, and short of that is known to do nothing but evaluate."""
    flow = flow_of(frame.f_code)
    raises = any(flow.instructions[at].opname == "RAISE_VARARGS" for at in positions)
    return raises and _only_evaluates(frame.f_code, positions, _names(frame), depth=0)


def may_catch(innermost: FrameType, at: int, raised: Raised) -> bool:
    for frame in _model_frames(innermost):
        flow = flow_of(frame.f_code)
        if is_signal(frame.f_code, raised):
            return True
        for start in flow.handlers(at if frame is innermost else position(frame)):
            if is_with(flow, start) and _may_swallow(frame, flow, start):
                return True
            if catches(flow, frame.f_globals, start, raised):
                return True
    return False


def may_see_symbol(innermost: FrameType) -> bool:
    """Whether the model could tell a `SymBool` from a bool, by `is` or by its type."""
    for frame in _model_frames(innermost):
        pairs = pairwise(flow_of(frame.f_code).instructions)
        is_compared = any(type(a.argval) is bool and b.opname == "IS_OP" for a, b in pairs)
        if is_compared or {"bool", "isinstance"} <= set(frame.f_code.co_names):
            return True
    return False


def _model_frames(innermost: FrameType) -> Iterator[FrameType]:
    for frame in outwards(innermost):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torch.export"):
            break
        if not module.startswith(_TRACERS):
            yield frame


def _names(frame: FrameType) -> dict[str, Any]:
    return {**vars(builtins), **frame.f_globals, **frame.f_locals}


def _may_swallow(frame: FrameType, flow: Flow, handler: int) -> bool:
    """The frame does not show its context managers, so look at what the `with` line names."""
    body = next(at for at in range(len(flow.instructions)) if handler in flow.handlers(at))
    lines = list(map(line_of, flow.instructions[:body]))
    item = [at for at in range(body) if lines[at] >= lines[-1]]
    managers = []
    for value in _loaded(flow, item, _names(frame)):
        if hasattr(value, "__exit__"):
            managers.append(value)
        elif inspect.isroutine(value) and inspect.isgeneratorfunction(inspect.unwrap(value)):
            managers.append(inspect.unwrap(value).__code__)
    return any(map(may_swallow, managers))


def _only_evaluates(code: CodeType, positions: Iterable[int], names: Any, depth: int) -> bool:
    """With nothing in reach but data and pure functions, allowed bytecode can have no effect."""
    flow = flow_of(code)
    rest = [at for at in sorted(positions) if not _only_raises(flow, at)]
    return all(_changes_nothing(flow.instructions[at]) for at in rest) and all(
        _is_inert(value, depth) for value in _loaded(flow, rest, names)
    )


def _changes_nothing(instruction: Instruction) -> bool:
    """Dynamo can tell whether `+=` or a closure's variable is the code's own. Export can't."""
    name = instruction.opname
    is_in_place = name == "BINARY_OP" and instruction.arg in range(13, 26)
    return allowed.only_evaluates(name) and not is_in_place and name != "STORE_DEREF"


def _only_raises(flow: Flow, at: int) -> bool:
    names = {flow.instructions[following].opname for following in flow.between(at, None)}
    return names.isdisjoint(["RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE", "JUMP_BACKWARD"])


def _loaded(flow: Flow, positions: Iterable[int], names: Mapping[str, object]) -> Iterator[Any]:
    """The value of each dotted name in the code. A name that is not known is an inert local."""
    value: Any = None
    for instruction in (flow.instructions[at] for at in positions):
        name = instruction.argval
        if instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            yield value
            is_name = instruction.opcode in (*dis.haslocal, *dis.hasfree, dis.opmap["LOAD_GLOBAL"])
            *others, value = (
                map(names.get, name if type(name) is tuple else [name]) if is_name else [None]
            )
            yield from others
            if isinstance(name, CodeType):
                yield _OPAQUE
        elif value is None or isinstance(value, _DATA):
            value = None if allowed.is_reading_method(name) else _OPAQUE
        else:
            owner, value = value, _attribute(value, name)
            if isinstance(value, FunctionType) and name in dir(type(owner)):
                value = value.__get__(owner)
    yield value


def _attribute(owner: object, name: str) -> Any:
    try:
        return attribute(owner, name)
    except AttributeError:
        return _OPAQUE


def _is_inert(value: Any, depth: int) -> bool:
    if type(value) in (list, tuple, dict):
        return all(_is_inert(x, depth) for x in (value.values() if type(value) is dict else value))
    if is_literal(value) or isinstance(value, _DATA):
        return True
    if any(value is builtin for builtin in allowed.BUILTINS):
        return value not in (getattr, super, type)
    if inspect.isroutine(value) and allowed.is_math(value):
        return True
    if not isinstance(function := getattr(value, "__func__", value), FunctionType) or depth > 4:
        return False
    code, closure = function.__code__, inspect.getclosurevars(function).nonlocals
    names = {**vars(builtins), **function.__globals__, **dict.fromkeys(code.co_varnames), **closure}
    if inspect.ismethod(value):
        names[code.co_varnames[0]] = value.__self__
    defaults = [function.__defaults__, function.__kwdefaults__]
    everything = range(len(flow_of(code).instructions))
    return _is_inert(defaults, depth) and _only_evaluates(code, everything, names, depth + 1)
