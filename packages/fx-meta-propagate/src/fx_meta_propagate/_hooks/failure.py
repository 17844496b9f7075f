"""Add the values and the source line to an assert that fails in `ExportedProgram.module()`."""

import contextlib
import functools
import re
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .. import _keys
from .._graphs import graphs, regenerate
from .._message import Check, describe, symbol_order, with_source, with_values
from .._origin import origin
from .callbacks import Callback
from .frames import running_node

_ASSERT = torch.ops.aten._assert_scalar.default
# These have no room for a place in their own message.
_TENSOR_ASSERTS = (
    torch.ops.aten._assert_async.default,
    torch.ops.aten._assert_async.msg,
    torch.ops.aten._assert_tensor_metadata.default,
)
_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_FREED = re.compile(r";  ((?:\w+ = )+)None\n")


def module(original: Callable[..., GraphModule], /, *args: Any, **kwargs: Any) -> GraphModule:
    gm = original(*args, **kwargs)
    has_asserts = False
    for graph in graphs(gm):
        find = functools.partial(graph.find_nodes, op="call_function")
        asserts = find(target=_ASSERT)
        has_asserts |= bool(asserts) or any(find(target=op) for op in _TENSOR_ASSERTS)
        if asserts and graph._codegen._body_transformer is None:
            names = {operand.name for node in asserts for operand in _operands(node)}
            graph._codegen._body_transformer = functools.partial(_keep_variables, names)
            regenerate(graph)
    if has_asserts:
        gm.register_forward_hook(Callback(_explain_failure), always_call=True)
    return gm


def _explain_failure(gm: GraphModule, args: Any, result: Any) -> None:
    """A forward hook. When forward raises, torch calls it while handling the exception."""
    if result is not None or torch.compiler.is_compiling():
        return
    error = sys.exception()
    if isinstance(error, RuntimeError) and len(error.args) == 1:
        with contextlib.suppress(Exception):  # Then the error is raised as it is.
            error.args = (_explained(error),)


def _explained(error: RuntimeError) -> Any:
    (text,) = error.args
    for frame, lineno in traceback.walk_tb(error.__traceback__):
        node = running_node(frame, lineno, {})
        if node is None:
            continue
        place = origin(node)
        if node.target is _ASSERT and node.args[1:] == (text,):
            text = _add_values(text, node, frame)
            return with_source(text, place) if place else text
        if node.target in _TENSOR_ASSERTS and place and describe(place) not in text:
            return text + describe(place)
    return text


def _keep_variables(names: set[str], body: list[str]) -> list[str]:
    """Generated code clears a variable after its last use, which is before the assert fails."""

    def edit(piece: str) -> str:
        if not (match := _FREED.fullmatch(piece)):
            return piece
        freed = [name for name in match[1].split(" = ")[:-1] if name not in names]
        return f";  {' = '.join(freed)} = None\n" if freed else "\n"

    return [edit(piece) for piece in body]


def _operands(check: Node) -> list[Node]:
    """The inputs, sizes and `item()` results from which an assert's condition is computed."""
    leaves, queue = [], check.all_input_nodes
    for node in queue:
        inputs = node.all_input_nodes
        if inputs and all(isinstance(n.meta.get("val"), _SCALARS) for n in inputs):
            queue += [n for n in inputs if n not in queue]
        elif isinstance(node.meta.get("val"), _SCALARS):
            leaves.append(node)
    return leaves


def _symbol(node: Node) -> str:
    value = node.meta["val"]
    expr = value.node._expr if hasattr(value, "node") else None
    return str(expr) if expr is not None and expr.is_Symbol else node.name


def _label(node: Node) -> str:
    if node.target is torch.ops.aten.sym_size.int and node.all_input_nodes[0].op == "placeholder":
        return f"{node.args[0]}.shape[{node.args[1]}]"
    return node.name if node.op == "placeholder" else _symbol(node)


def _add_values(text: str, node: Node, frame: FrameType) -> str:
    check: Check = node.meta.get(_keys.CHECK, {})
    operands = sorted(_operands(node), key=lambda operand: symbol_order(_symbol(operand)))
    then, now = check.get("symbols", []), [_symbol(operand) for operand in operands]
    # The names of input sizes have no order, so two of them can't be followed through a renaming.
    sizes = [name for name in then if name.startswith("s")]
    if len(then) != len(now) or (len(sizes) > 1 and not set(sizes) <= set(now)):
        check, then = {}, now
    values, unnamed = {}, {}
    for symbol, operand in zip(then, operands, strict=True):
        if (value := frame.f_locals.get(operand.name)) is not None:
            values[symbol] = value
            if symbol not in check.get("variables", {}).values():
                unnamed[_label(operand)] = value
    return with_values(text, check, values, unnamed)
