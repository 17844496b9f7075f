"""What Dynamo knows about the line that it is tracing."""

import contextlib
from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any

import torch
import torch.fx.traceback as fx_traceback
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import (
    CellVariable,
    LazyVariableTracker,
    NestedUserFunctionVariable,
    SymNodeVariable,
    TensorVariable,
)
from torch.fx import Node

from .. import _keys
from .._origin import is_user_file
from . import frames, tracing
from .checks import evaluate_message

# The position of the message among the arguments. It follows the condition.
_MESSAGE_AT = {
    "_check": 1,
    "_check_index": 1,
    "_check_is_size": 1,
    "_check_not_implemented": 1,
    "_check_type": 1,
    "_check_value": 1,
    "_check_with": 2,
}


def create_node(original: Callable[..., Node], output: Any, /, *args: Any, **kwargs: Any) -> Node:
    """Dynamo places the nodes that have a proxy. Entering no_grad or autocast has none."""
    node = original(output, *args, **kwargs)
    if node.op == "call_function" and not node.stack_trace:
        tx, trace = output.current_tx, ""
        if tx.nn_module_stack:
            node.meta["nn_module_stack"] = tx.nn_module_stack.copy()
        while tx is not None:
            if is_user_file(tx.f_code.co_filename):
                line = frames.format_frame(tx.f_code.co_filename, tx.lineno, tx.f_code.co_name)
                trace = line + trace
            tx = tx.parent
        if trace:
            node.stack_trace = trace
    return node


def call(
    original: Callable[..., Any], self: Any, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Move a check's message from its arguments, where export can't hold it, to its metadata."""
    name = getattr(self.value, "__name__", "")
    if name not in _MESSAGE_AT or tracing.current.get() is None:
        return original(self, tx, args, kwargs)
    at = _MESSAGE_AT[name]
    message = args[at] if len(args) > at else kwargs.get("message")
    condition = args[at - 1] if len(args) >= at else kwargs.get("cond")
    fails_now = condition is None or (
        condition.is_python_constant() and condition.as_python_constant() is False
    )
    if message is None or fails_now or self.value is not getattr(torch, name, None):
        return original(self, tx, args, kwargs)
    check = evaluate_message(_value(tx, message), tx.output.shape_env)
    others = {key: value for key, value in kwargs.items() if key != "message"}
    if name == "_check_with":  # its message has no default
        others["message"] = torch._dynamo.variables.ConstantVariable.create(None)
    meta = fx_traceback.get_current_meta()
    meta[_keys.CHECK] = check
    try:
        return original(self, tx, args[:at], others)
    finally:
        del meta[_keys.CHECK]


def local_values() -> dict[str, Any]:
    """The local variables of the function that Dynamo is tracing."""
    tx = InstructionTranslator.current_tx().output.current_tx
    return {
        name: _value(tx, variable)
        for name, variable in tx.symbolic_locals.items()
        if not issubclass(type(variable), NestedUserFunctionVariable)
    }


class _Unknown:
    """Stands for a value that exists only at run time."""

    def __repr__(self) -> str:
        return "?"


def _value(tx: Any, variable: Any) -> Any:
    """What `variable` stands for, found without making Dynamo guard on it or lift it."""
    if issubclass(type(variable), LazyVariableTracker):  # isinstance() would realize it
        if not variable.is_realized():
            return variable.peek_value()
        variable = variable.unwrap()
    if isinstance(variable, CellVariable):
        effects = tx.output.side_effects
        if variable.pre_existing_contents is None and not effects.has_pending_mutation(variable):
            return _Unknown()
        return _value(tx, effects.load_cell(variable))
    if isinstance(variable, SymNodeVariable):
        return variable.sym_num
    if isinstance(variable, TensorVariable):
        return variable.as_proxy().node.meta.get("example_value")
    if isinstance(variable, NestedUserFunctionVariable):
        return _function(tx, variable)
    with contextlib.suppress(NotImplementedError):
        return variable.as_python_constant()
    return getattr(variable, "value", _Unknown())


def _function(tx: Any, variable: Any) -> FunctionType:
    def values(group: Any) -> list[Any]:
        return [] if group is None else [_value(tx, item) for item in group.items]

    cells = tuple(map(CellType, values(variable.closure)))
    defaults = tuple(values(variable.defaults))
    return FunctionType(variable.get_code(), variable.f_globals, None, defaults, cells)
