"""A graph's results: the floating-point values that it returns, or writes to an input."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node

from ..._conditions import packet

aten = torch.ops.aten

RESULTS = "result_count"
"""In a forward graph's output's `meta`: how many outputs are not just saved for backward."""

_REARRANGE = (aten.permute, aten.reshape, aten.view, aten.unsqueeze)


def results(node: Node, is_checked: Callable[[Node], bool]) -> Iterator[tuple[Node, Node]]:
    """What leaves the checked part of the graph at this node, each with the node to test it by."""
    for value, before in _published(node):
        if is_float(value) and is_checked(value):
            yield unshaped(value), before
    if node.op == "call_function" and not is_checked(node):
        operands = (x for x in node.all_input_nodes if x.op == "call_function")
        yield from ((x, node) for x in operands if is_float(x) and is_checked(x))


def _published(node: Node) -> Iterator[tuple[Node, Node]]:
    args: Any = node.args
    if node.op == "output":
        # An input that is handed back, such as a cache, may never have been filled.
        returned = _nodes(args[0][: node.meta.get(RESULTS)])
        yield from ((value, node) for value in returned if not _is_input(value))
    elif _writes(node) and any(map(_is_input, written := _nodes(args[0]))):
        if str(node.target).startswith(("aten.copy_", "aten.index_put", "aten.scatter")):
            yield from ((value, node) for value in _nodes(args[1:]))
        else:
            yield from ((value, node.next) for value in written)


def _nodes(given: Any) -> list[Node]:
    listed = given if isinstance(given, (list, tuple)) else [given]
    return [item for item in listed if isinstance(item, Node)]


def _writes(node: Any) -> bool:
    return hasattr(node.target, "_schema") and node.target._schema.is_mutable and bool(node.args)


def _is_input(node: Any) -> bool:
    while isinstance(node, Node) and (getattr(node.target, "is_view", False) or _writes(node)):
        node = node.args[0]
    return isinstance(node, Node) and node.op == "placeholder"


def unshaped(node: Any) -> Node:
    """The node of which this is a rearrangement."""
    while packet(node) in _REARRANGE and node.target is not aten.view.dtype:
        node = node.args[0]
    return node


def is_float(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1
