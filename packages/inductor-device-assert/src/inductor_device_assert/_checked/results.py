"""Check ops on a graph's results: the floats that it returns, writes to an input, or chooses by."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTOutput
from torch.fx import GraphModule, Node

from .._ir.conditions import packet
from .._ir.encoding import encode
from .._ir.fx import arguments, is_mutable
from .._ir.hazards import PROBABILITIES, is_integer
from .._ir.place import Place
from .._ir.site import Site
from .._lowering.client import USER_OUTPUTS
from .floats import is_inexact
from .operands import add
from .selection import Selection

aten = torch.ops.aten

_REARRANGE = (aten.permute, aten.reshape, aten.view, aten.unsqueeze)
_CHOOSING = (aten.argmax, aten.argmin, aten.max, aten.min, aten.topk, aten.sort)


class Result(NamedTuple):
    value: Node
    before: Node
    """The node before which the value must be known to be clean."""
    role: Literal["returned", "kept", "chosen from"]


def add_result_checks(gm: GraphModule, selection: Selection, is_backward: bool) -> None:
    if not selection.kinds or (is_backward and not selection.tests_gradients):
        return
    goes_on = selection.is_partial and not is_backward
    untested = () if is_backward else selection.untested
    nodes = list(gm.graph.nodes)
    for result in _results(nodes, lambda node: selection.covers(node.meta), goes_on, untested):
        # Masking with an infinity is the usual way to rule out a choice.
        kinds = tuple(k for k in selection.kinds if k == "nan" or result.role != "chosen from")
        role: str = result.role if result.role == "returned" else "kept"
        if is_backward and role == "returned":
            kinds, role = ("nan", "inf"), "gradient"
        if kinds:
            _add_check(result, kinds, "crossing" if goes_on and role == "returned" else role)


def _add_check(result: Result, kinds: tuple[str, ...], role: str) -> None:
    new, x = partial(add, result.before), result.value
    if x.meta["val"].is_complex():
        x = new(aten.view_as_real.default, x)
    elif x.meta["val"].itemsize == 1:
        x = new(torch.ops.prims.convert_element_type.default, x, torch.float32)
    if kinds == ("nan",):
        ok = new(aten.logical_not.default, new(aten.isnan.default, x))
    else:
        ok = new(aten.ne.Scalar, new(aten.abs.default, x), math.inf)
        ok = new(aten.mul.Tensor, new(aten.eq.Tensor, x, x), ok) if "nan" in kinds else ok
    what = " or ".join({"nan": "a NaN", "inf": "an infinity"}[kind] for kind in kinds)
    message = f"a {'gradient' if role == 'gradient' else 'result'} holds {what}"
    site = Site((message,), Place.of(result.value.meta), automatic=role)
    new(aten._assert_async.msg, new(aten._is_all_true.default, ok), encode(site))


def _results(
    nodes: list[Node], is_checked: Callable[[Node], bool], goes_on: bool, untested: Collection[int]
) -> list[Result]:
    """In the order of the nodes that they come before.

    `goes_on` tells whether the call's caller may go on with a NaN that it returns.
    """
    published = [result for node in nodes for result in _published(node, untested)]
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


def _published(node: Node, untested: Collection[int]) -> list[Result]:
    args: Any = node.args
    if node.op == "output":
        # An input that is handed back, such as a cache, may never have been filled.
        outputs = enumerate(args[0][: node.meta.get(USER_OUTPUTS)])
        returned = _nodes([x for at, x in outputs if _number(node, at) not in untested])
        return [Result(value, node, "returned") for value in returned if not _is_input(value)]
    if not (_writes(node) and any(map(_is_input, written := _nodes(args[0])))):
        return []
    if str(node.target).startswith(("aten.copy_", "aten.index_put", "aten.scatter")):
        return [Result(value, node, "kept") for value in _nodes(args[1:])]
    return [Result(value, node.next, "kept") for value in written]


def _number(output: Node, position: int) -> int | None:
    """Of the result in Dynamo's graph. AOTAutograd adds outputs, and takes a DTensor apart."""
    description = output.meta["desc"][position] if output.meta.get("desc") else None
    while hasattr(description, "base"):
        description = description.base  # type: ignore[union-attr]
    return description.idx if isinstance(description, PlainAOTOutput) else None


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
    """The value on the device that computed it, where its check fuses."""
    node = _unshaped(node)
    if packet(node) is aten.scalar_tensor and packet(node.args[0]) is aten._local_scalar_dense:
        node = node.args[0]
    elif packet(node) is not torch.ops.prims.device_put:
        return node
    return _unmoved(node.args[0])


def _unshaped(node: Any) -> Node:
    """The node of which this is a rearrangement."""
    while packet(node) in _REARRANGE:
        node = node.args[0]
    return node


def is_float(node: Node) -> bool:
    return is_inexact(node.meta.get("val"))
