"""Remember who asked for each condition that the ShapeEnv will assert at run time."""

import sys
import weakref
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
import torch.fx.traceback as fx_traceback
from torch.fx.experimental.symbolic_shapes import ShapeEnv, canonicalize_bool_expr

from .. import _keys
from .._inherit import Meta, place_of
from .._message import Check
from .._origin import is_user_file, source_line
from . import frames, tracing
from .lazy_message import evaluate_message
from .symbols import name_symbols

_CHECK_WITH = torch._check_with.__code__

# torch.compile has no end at which to drop these. The values hold no node or tensor, which would
# lead back to the ShapeEnv and keep it alive.
_compiling: weakref.WeakKeyDictionary[ShapeEnv, dict[Any, Meta]] = weakref.WeakKeyDictionary()


def requests(shape_env: ShapeEnv) -> dict[Any, Meta]:
    """The metadata of whoever first asked for a condition, by canonical expression and by text."""
    state = tracing.current.get()
    return (_compiling if state is None else state.requests).setdefault(shape_env, {})


def defer(
    original: Callable[..., bool], self: ShapeEnv, orig_expr: Any, *args: Any, **kwargs: Any
) -> bool:
    before = self.num_deferred_runtime_asserts
    result = original(self, orig_expr, *args, **kwargs)
    if self.num_deferred_runtime_asserts != before:
        _record(self, canonicalize_bool_expr(orig_expr))
    return result


def narrow(
    original: Callable[..., None], self: ShapeEnv, symbol: Any, *args: Any, **kwargs: Any
) -> None:
    """torch asserts the final range of a data-dependent symbol, whichever checks led to it."""
    old = self.var_to_range.get(symbol)
    original(self, symbol, *args, **kwargs)
    if old is not None and self.is_unbacked_symint(symbol):
        new = self.var_to_range[symbol]
        if new.lower != old.lower:
            _record(self, symbol >= new.lower)
        if new.upper != old.upper:
            _record(self, symbol <= new.upper)


def _record(shape_env: ShapeEnv, condition: Any) -> None:
    table = requests(shape_env)
    canonical = canonicalize_bool_expr(condition)
    request = table.get(canonical) or _asker(shape_env, condition)
    if source_line(request):
        table[canonical] = table[str(condition)] = request


def _asker(shape_env: ShapeEnv, condition: Any) -> Meta:
    dynamo = sys.modules.get("torch._dynamo.utils")
    node = dynamo.get_current_node() if dynamo else None
    known = node.meta if node is not None else fx_traceback.get_current_meta()
    request = place_of(known)
    state = tracing.current.get()
    if state is None:  # torch.compile, whose messages stay as they are
        return request if torch.compiler.is_compiling() else {}

    stack = frames.walk(tracing.export.__code__)
    tracing.complete(request, state, stack)
    if state.in_python:
        request["nn_module_stack"] = tracing.module_stack(state, request.get("nn_module_stack", {}))
    elif node is not None:
        state.from_dynamo.append(request)
    check: Check = request.get(_keys.CHECK, known.get(_keys.CHECK, {})).copy()
    if "message" not in check:
        check |= evaluate_message(_pending_message(), shape_env)
    # A retraced check keeps its names. A bound that follows from it may have fewer symbols.
    if len(check.get("symbols", ())) != len(condition.free_symbols):
        if node is not None:
            from .dynamo import local_values

            values: Mapping[str, Any] = local_values()
        else:
            values = _locals_at(stack.inside or stack.outside)
        filename, lineno, _ = source_line(request) or ("", 0, "")
        check |= name_symbols(condition, values, filename, lineno)
    request[_keys.CHECK] = check
    return request


def _locals_at(stack: list[FrameType]) -> Mapping[str, Any]:
    return next((f.f_locals for f in reversed(stack) if is_user_file(f.f_code.co_filename)), {})


def _pending_message() -> Any:
    """The message of the `torch._check` being run. Wrapping that would slow eager code down."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        if frame.f_code is _CHECK_WITH:
            return frame.f_locals["message"]
        frame = frame.f_back
    return None
