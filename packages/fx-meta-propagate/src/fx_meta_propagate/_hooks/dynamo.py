"""What Dynamo knows about the line that it is tracing."""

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
from torch._dynamo.variables.lists import BaseListVariable
from torch.fx import Node

from .. import _keys
from .._origin import is_user_file
from . import frames, tracing
from .lazy_message import evaluate_message
from .symbols import name_symbols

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
    if fails_now or self.value is not getattr(torch, name, None):
        return original(self, tx, args, kwargs)
    check = {} if message is None else evaluate_message(_message(tx, message), tx.output.shape_env)
    if isinstance(value := _value(tx, condition), torch.SymBool | torch.SymInt):
        check |= name_symbols(value.node.expr, local_values(), tx.f_code.co_filename, tx.lineno)
    others = {key: value for key, value in kwargs.items() if key != "message"}
    if name == "_check_with":  # a graph can't hold an exception class, and asserts don't keep it
        self, args, at = type(self)(torch._check), [condition], 1
        others = {}
    meta = fx_traceback.get_current_meta()
    meta[_keys.CHECK] = check
    try:
        return original(self, tx, args[:at], others)
    finally:
        del meta[_keys.CHECK]


def local_values() -> dict[str, Any]:
    """The local variables of the function that Dynamo is tracing."""
    tx = InstructionTranslator.current_tx().output.current_tx
    return {name: _value(tx, variable) for name, variable in tx.symbolic_locals.items()}


class _Unknown:
    """Stands for a value that Dynamo holds in a form of its own."""

    def __repr__(self) -> str:
        return "?"


def _value(tx: Any, variable: Any) -> Any:
    """What `variable` stands for, found without making Dynamo guard on it or lift it."""
    if issubclass(type(variable), LazyVariableTracker):  # isinstance() would realize it
        return _value(tx, variable.unwrap()) if variable.is_realized() else variable.peek_value()
    if isinstance(variable, CellVariable):
        effects = tx.output.side_effects
        assigned = effects.has_pending_mutation_of_attr(variable, "cell_contents")
        if assigned or variable.pre_existing_contents is not None:
            return _value(tx, effects.load_cell(variable))
    if isinstance(variable, SymNodeVariable):
        return variable.sym_num
    if isinstance(variable, TensorVariable):
        return variable.as_proxy().node.meta.get("example_value")
    if isinstance(variable, BaseListVariable):
        items = [_value(tx, item) for item in variable.items]
        return items if variable.python_type() is list else tuple(items)
    held = vars(variable)
    return held.get("value", held.get("fn", _Unknown()))


def _message(tx: Any, variable: Any) -> Any:
    """Like `_value`, and makes a lambda of the traced code into a function that can be called."""
    if not issubclass(type(variable), NestedUserFunctionVariable):
        return _value(tx, variable)
    defaults, closure = (
        () if group is None else _value(tx, group)
        for group in (variable.defaults, variable.closure)
    )
    cells = tuple(map(CellType, closure))
    return FunctionType(variable.get_code(), variable.f_globals, None, defaults, cells)
