"""Find the line that is asking the ShapeEnv for a condition, and the message that it gave."""

import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch
import torch.fx.traceback as fx_traceback
from torch._dynamo.utils import get_current_node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .. import _keys
from .._inherit import Meta, place_of
from .._message import Check
from .._origin import is_user_file, source_line
from . import dynamo, frames, tracing
from .lazy_message import evaluate_message
from .symbols import name_symbols

_CHECK_WITH = torch._check_with.__code__


def place() -> dict[str, Any]:
    """The metadata that a node would get here, with what is already known of a check."""
    node, current = get_current_node(), fx_traceback.get_current_meta()
    known = {**dynamo.place(), **current} if node is None else node.meta
    request = place_of(known)
    if check := known.get(_keys.CHECK) or current.get(_keys.CHECK):
        request[_keys.CHECK] = check
    state = tracing.current.get()
    if state is None:
        return request if torch.compiler.is_compiling() else {}
    tracing.complete(request, state, frames.walk(tracing.export.__code__))
    if state.in_python:
        request["nn_module_stack"] = tracing.module_stack(state, request.get("nn_module_stack", {}))
    elif node is not None or dynamo.translators():
        state.from_dynamo.append(request)
    return request


def place_and_check(shape_env: ShapeEnv, condition: Any) -> Meta:
    """`place()`, with the message and the names of the variables."""
    request = place()
    if tracing.current.get() is None:  # Under torch.compile, only the user's own checks have those.
        return request
    check: Check = request.get(_keys.CHECK, {}).copy()
    if "message" not in check and (frame := _running_check()):
        check |= evaluate_message(frame.f_locals["message"], shape_env)
    # A retraced check keeps its names. A bound that follows from it may have fewer symbols.
    if len(check.get("symbols", ())) != len(condition.free_symbols):
        filename, lineno, _ = source_line(request) or ("", 0, "")
        check |= name_symbols(condition, _local_values(), filename, lineno)
    request[_keys.CHECK] = check
    return request


def own_message(request: Meta, shape_env: ShapeEnv) -> Check:
    """The message of the running check, unless that is one inside an op."""
    if _keys.CHECK in request:
        return request[_keys.CHECK]
    frame = _running_check()
    message = frame and frame.f_locals["message"]
    code = getattr(message, "__code__", None)
    return evaluate_message(message, shape_env) if code and is_user_file(code.co_filename) else {}


def _local_values() -> Mapping[str, Any]:
    if get_current_node() is not None:
        return dynamo.local_values()
    stack = frames.walk(tracing.export.__code__)
    innermost_first = reversed(stack.inside or stack.outside)
    return next((f.f_locals for f in innermost_first if is_user_file(f.f_code.co_filename)), {})


def _running_check() -> FrameType | None:
    """The frame of the `torch._check` being run. Wrapping that would slow eager code down."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        if frame.f_code is _CHECK_WITH:
            return frame
        frame = frame.f_back
    return None
