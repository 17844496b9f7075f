"""What Dynamo knows about the line that it is tracing."""

from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any

import torch
import torch.fx.traceback as fx_traceback
from torch._dynamo.symbolic_convert import tls
from torch._dynamo.variables import (
    CellVariable,
    LazyVariableTracker,
    NestedUserFunctionVariable,
    SymNodeVariable,
    TensorVariable,
)
from torch._dynamo.variables.lists import BaseListVariable
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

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
        node.meta.update(place())
    return node


def translators() -> list[Any]:
    """One for each function that Dynamo is in the middle of tracing, outermost first."""
    found: list[Any] = []
    root = getattr(tls, "current_tx", None)
    tx = root and root.output.current_tx
    while tx is not None:
        found.insert(0, tx)
        tx = tx.parent
    return found


def place() -> dict[str, Any]:
    """The lines and modules that Dynamo is tracing, as a node's metadata."""
    stack, meta = translators(), {}
    if stack and stack[-1].nn_module_stack:
        meta["nn_module_stack"] = stack[-1].nn_module_stack.copy()
    lines = [(tx.f_code.co_filename, tx.lineno, tx.f_code.co_name) for tx in stack]
    own = [at for at in lines if is_user_file(at[0]) and not frames.runs_guards(at[0], at[2])]
    if own:
        meta["stack_trace"] = "".join(frames.format_frame(*line) for line in own)
    return meta


def call(
    original: Callable[..., Any], self: Any, tx: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Put a check's message in its metadata. Export can't hold it among the arguments."""
    name = getattr(self.value, "__name__", "")
    if name not in _MESSAGE_AT:
        return original(self, tx, args, kwargs)
    at = _MESSAGE_AT[name]
    message = args[at] if len(args) > at else kwargs.get("message")
    condition = args[at - 1] if len(args) >= at else kwargs.get("cond")
    fails_now = condition is None or (
        condition.is_python_constant() and condition.as_python_constant() is False
    )
    if fails_now or self.value is not getattr(torch, name, None):
        return original(self, tx, args, kwargs)
    value, is_export = _value(tx, condition), tracing.current.get() is not None
    is_symbolic = isinstance(value, torch.SymBool | torch.SymInt)
    if not is_export and not (is_symbolic and free_unbacked_symbols(value)):
        return original(self, tx, args, kwargs)  # It becomes a guard of Dynamo's, not an assert.
    check = {} if message is None else evaluate_message(_message(tx, message), tx.output.shape_env)
    if is_symbolic:
        check |= name_symbols(value.node.expr, local_values(), tx.f_code.co_filename, tx.lineno)
    if is_export:
        args, kwargs = args[:at], {key: value for key, value in kwargs.items() if key != "message"}
        if name == "_check_with":  # A graph can't hold an exception class, nor does an assert.
            self, args, kwargs = type(self)(torch._check), [condition], {}
    meta = fx_traceback.get_current_meta()
    meta[_keys.CHECK] = check
    try:
        result = original(self, tx, args, kwargs)
    finally:
        del meta[_keys.CHECK]
    # Only export copies the current metadata to a new node.
    if (node := next(iter(reversed(tx.output.graph.nodes)), None)) and node.target is self.value:
        node.meta.setdefault(_keys.CHECK, check)
    return result


def local_values() -> dict[str, Any]:
    """The local variables of the function that Dynamo is tracing."""
    tx = translators()[-1]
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
