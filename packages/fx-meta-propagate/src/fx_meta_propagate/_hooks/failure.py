"""Add the user's line and the values to an error that an exported program raises in Python."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import _keys
from .._graphs import called_graph, target_name
from .._message import describe, with_source, with_values
from .._origin import origin
from .._requirements import Inputs

_ASSERT = torch.ops.aten._assert_scalar.default
# These have no room for a place in their own message.
_TENSOR_ASSERTS = (
    torch.ops.aten._assert_async.default,
    torch.ops.aten._assert_async.msg,
    torch.ops.aten._assert_tensor_metadata.default,
)
_SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_EXPLAINED = "_has_origin"  # The innermost graph knows best, so those around it add nothing.


def explain(error: Exception, node: Node, values: Mapping[str, Any]) -> None:
    """`node` has raised `error`. `values` has those of its graph's nodes, by name."""
    with contextlib.suppress(Exception):  # Then the error is raised as it is.
        if _EXPLAINED in vars(error):
            return
        place = origin(node)
        if node.target == "_guards_fn":
            inputs = node.all_input_nodes
            explain_refusal(error, inputs, [values[each.name] for each in inputs])
        elif node.target is _ASSERT:
            own = str(node.args[1])  # An Interpreter adds lines of its own after this.
            text = _with_values(own, node, values)
            text = with_source(text, place) if place else text
            error.args = (error.args[0].replace(own, text, 1),)
        elif place is None or called_graph(node):
            return
        elif node.target in _TENSOR_ASSERTS:
            error.args = (error.args[0] + describe(place),)
        else:
            error.add_note(f"  raised by {target_name(node)}{describe(place)}")
        vars(error)[_EXPLAINED] = True


def explain_refusal(error: Exception, placeholders: Sequence[Node], given: Sequence[Any]) -> None:
    if torch.compiler.is_compiling():  # Measuring a symbolic size would add a guard.
        return
    with contextlib.suppress(Exception):
        (text,) = error.args
        error.args = (text + Inputs(placeholders).explain_refusal(given),)


def shown_by_asserts(graph: Graph) -> set[str]:
    asserts = graph.find_nodes(op="call_function", target=_ASSERT)
    return {operand.name for node in asserts for operand in _operands(node)}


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


def _with_values(text: str, node: Node, values: Mapping[str, Any]) -> str:
    operands = {_symbol(each): (_label(each), values.get(each.name)) for each in _operands(node)}
    return "".join(map(str, with_values(text, node.meta.get(_keys.CHECK, {}), operands)))
