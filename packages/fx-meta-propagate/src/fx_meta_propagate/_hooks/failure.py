"""Add the actual values to an assert that fails in `ExportedProgram.module()`."""

import functools
import os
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
from .._message import Check, describe, symbol_order, with_values
from .._origin import origin
from .frames import running_node

_ASSERT = torch.ops.aten._assert_scalar.default
_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_PLUMBING = (os.path.dirname(__file__), torch._ops.__file__)  # between an op and its caller
_FREED = re.compile(r";  ((?:\w+ = )+)None\n")


def module(original: Callable[..., GraphModule], /, *args: Any, **kwargs: Any) -> GraphModule:
    """Generated code clears a variable after its last use, which is before the assert."""
    gm = original(*args, **kwargs)
    for graph in graphs(gm):
        asserts = graph.find_nodes(op="call_function", target=_ASSERT)
        if asserts and graph._codegen._body_transformer is None:
            names = {operand.name for node in asserts for operand in _operands(node)}
            graph._codegen._body_transformer = functools.partial(_keep_variables, names)
            regenerate(graph)
    return gm


def _keep_variables(names: set[str], body: list[str]) -> list[str]:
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


def _explain_scalar(text: str, node: Node, frame: FrameType) -> str:
    check: Check = node.meta.get(_keys.CHECK) or {}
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


def _explain_tensor(text: str, node: Node, frame: FrameType) -> str:
    # Only export sets torch_fn. The graphs of torch.compile keep their messages as they are.
    place = origin(node) if "torch_fn" in node.meta else None
    return text + describe(place) if place else text


def _explaining(
    explain: Callable[[str, Node, FrameType], str],
    original: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    try:
        return original(*args, **kwargs)
    except RuntimeError as error:
        callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        frame = next((f for f in callers if not f.f_code.co_filename.startswith(_PLUMBING)), None)
        if error.args and frame and (node := running_node(frame, {})):
            error.args = (explain(str(error.args[0]), node, frame), *error.args[1:])
        raise


scalar_assert = functools.partial(_explaining, _explain_scalar)
tensor_assert = functools.partial(_explaining, _explain_tensor)
