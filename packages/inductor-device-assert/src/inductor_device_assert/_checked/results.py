"""A graph's results: the floats that it returns, writes to an input, or chooses by."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import Node

from .._ir.conditions import packet
from .._ir.fx import arguments, is_mutable
from .._ir.hazards import PROBABILITIES, is_integer
from .._lowering.client import USER_OUTPUTS

aten = torch.ops.aten

_REARRANGE = (aten.permute, aten.reshape, aten.view, aten.unsqueeze)
_CHOOSING = (aten.argmax, aten.argmin, aten.max, aten.min, aten.topk, aten.sort)


class Result(NamedTuple):
    value: Node
    before: Node
    """The node before which the value must be known to be clean."""
    role: Literal["returned", "kept", "chosen from"]


def results(nodes: list[Node], is_checked: Callable[[Node], bool], goes_on: bool) -> list[Result]:
    """In the order of the nodes that they come before.

    `goes_on` tells whether the call's caller may go on with a NaN that it returns.
    """
    published = [result for node in nodes for result in _published(node)]
    found = [
        result._replace(value=value)
        for result in (*published, *_choices(published), *filter(None, map(_sampled, nodes)))
        if is_checked(result.value) and is_float(value := _unmoved(result.value))
    ]
    found += [
        Result(operand, node, "kept")
        for node in nodes
        if node.op == "call_function" and not is_checked(node)
        for operand in node.all_input_nodes
        if operand.op == "call_function" and is_float(operand) and is_checked(operand)
    ]
    # The graph ends with its writes to inputs. All of them are made, or none.
    last_writes = [n for n in nodes if n.target is aten.copy_.default and _is_input(n.args[0])]
    for first in last_writes[:1]:
        for at, result in enumerate(found):
            if result.value < first < result.before and not (goes_on and result.role == "returned"):
                found[at] = result._replace(before=first)
    return sorted(dict.fromkeys(found), key=lambda result: result.before)


def _published(node: Node) -> list[Result]:
    args: Any = node.args
    if node.op == "output":
        # An input that is handed back, such as a cache, may never have been filled.
        returned = _nodes(args[0][: node.meta.get(USER_OUTPUTS)])
        return [Result(value, node, "returned") for value in returned if not _is_input(value)]
    if not (_writes(node) and any(map(_is_input, written := _nodes(args[0])))):
        return []
    if str(node.target).startswith(("aten.copy_", "aten.index_put", "aten.scatter")):
        return [Result(value, node, "kept") for value in _nodes(args[1:])]
    return [Result(value, node.next, "kept") for value in written]


def _choices(published: list[Result]) -> Iterator[Result]:
    """An index hides a NaN, so the scores that it was chosen by are tested instead."""
    seen: set[Node] = set()
    unvisited = [result.value for result in published if not is_float(result.value)]
    while unvisited:
        if (node := unvisited.pop()) in seen or packet(node) is aten.where:
            continue
        seen.add(node)
        if packet(node) in _CHOOSING and is_float(scores := node.all_input_nodes[0]):
            yield Result(scores, node, "chosen from")
        elif is_integer(node.meta.get("val")):
            unvisited += (operand for operand in node.all_input_nodes if not is_float(operand))


def _sampled(node: Node) -> Result | None:
    """On a GPU, ATen's own test of a probability would end the CUDA context."""
    name = PROBABILITIES.get(packet(node))
    given = arguments(node).get(name) if name else None
    return Result(given, node, "chosen from") if isinstance(given, Node) else None


def _nodes(given: object) -> list[Node]:
    listed = given if isinstance(given, (list, tuple)) else [given]
    return [item for item in listed if isinstance(item, Node)]


def _writes(node: Any) -> bool:
    return is_mutable(node.target) and bool(node.args)


def _is_input(node: object) -> bool:
    while isinstance(node, Node) and (getattr(node.target, "is_view", False) or _writes(node)):
        node = node.args[0]
    return isinstance(node, Node) and node.op == "placeholder"


def _unmoved(node: Any) -> Node:
    """The value on the device that computed it, whose record has the flags that lead to it."""
    node = unshaped(node)
    if packet(node) is aten.scalar_tensor and packet(node.args[0]) is aten._local_scalar_dense:
        node = node.args[0]
    elif packet(node) is not torch.ops.prims.device_put:
        return node
    return _unmoved(node.args[0])


def unshaped(node: Any) -> Node:
    """The node of which this is a rearrangement."""
    while packet(node) in _REARRANGE:
        node = node.args[0]
    return node


def is_float(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize > 1
