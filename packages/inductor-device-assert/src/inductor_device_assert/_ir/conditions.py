"""Read an assert's condition in an ATen graph: which elementwise tests is it made of?"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

HALF = (torch.float16, torch.bfloat16)

_NOT = {aten.logical_not, aten.bitwise_not}
_SAME_ELEMENTS = {aten.alias, aten.clone, aten.reshape, aten.squeeze, aten.unsqueeze, aten.view}
# Keyed by the truth wanted of the result, which is then wanted of every operand's every element.
_REDUCTIONS = {True: {aten.all, aten._is_all_true}, False: {aten.any, aten._is_any_true}}
_ABOVE, _BELOW = (aten.gt, aten.ge), (aten.lt, aten.le)
_CONNECTIVES = {
    True: {aten.logical_and, aten.bitwise_and, aten.mul},
    False: {aten.logical_or, aten.bitwise_or},
}


class Test(NamedTuple):
    """Every element of `tensor` must have the truth value `want`."""

    tensor: Node
    want: bool
    reader: Node
    """The node that read `tensor`. The test must see it as it was there."""
    values: tuple[Node, ...] = ()
    """What to record of the element that fails."""
    comparison: tuple[Any, Any] | None = None
    """An op and a number. If given, the test is of `op(tensor, number)`."""


def packet(node: object) -> Any:
    """The op that a node calls, whatever the overload. `view(dtype)` is not like other views."""
    target = getattr(node, "target", None)
    return target if target is aten.view.dtype else getattr(target, "overloadpacket", None)


def is_bool(node: object) -> bool:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(value, torch.Tensor) and value.dtype == torch.bool


def is_single(node: Node) -> bool:
    return statically_known_true(node.meta["val"].numel() == 1)


def elementwise_tests(node: Node, reader: Node, want: bool = True) -> Iterator[Test]:
    """Tests that all pass exactly when every element of `node` has the truth value `want`."""
    op = packet(node)
    args: Any = node.args
    if getattr(op, "__name__", None) == "shown":
        yield Test(args[0], want, node, tuple(args[1]))
        return
    if extreme := _bounded_extreme(node, want):
        yield Test(extreme.args[0], want, extreme, comparison=(node.target, args[1]))
        return
    operands: list[Any] = []
    if op in _REDUCTIONS[want] or op in _SAME_ELEMENTS:
        operands = [node.args[0]]
    elif op in _NOT and is_bool(node):
        operands, want = [node.args[0]], not want
    elif op in _CONNECTIVES[want] and all(map(is_bool, node.args)) and is_single(node):
        # Only of single values: broadcasting against an empty tensor would drop elements.
        operands = [] if finite_operand(node) else list(node.args)
    if not operands or any(operand.meta["val"].is_complex() for operand in operands):
        yield Test(node, want ^ (bool(operands) and op in _NOT), reader)
        return
    for operand in operands:
        yield from elementwise_tests(operand, node, want)


def _bounded_extreme(node: Node, want: bool) -> Any:
    """The `min` in `x.min() > 0`, which is `(x > 0).all()`, and likewise a `max`."""
    op = packet(node)
    if op not in (*_ABOVE, *_BELOW) or type(node.args[1]) not in (int, float):
        return None
    extreme: Any = node.args[0]
    if packet(extreme) is aten.clone:
        extreme = extreme.args[0]
    is_min = (op in _ABOVE) == want
    if packet(extreme) not in ((aten.min, aten.amin) if is_min else (aten.max, aten.amax)):
        return None
    value = extreme.meta["val"]
    if not torch.is_tensor(value) or len(extreme.all_input_nodes) > 1 or not is_single(extreme):
        return None
    if not statically_known_true(extreme.args[0].meta["val"].numel() > 0):
        return None  # The least of no elements is an error.
    # One NaN makes `x.min() < 0` false, whatever the other elements are.
    return extreme if want or not value.is_floating_point() else None


def finite_operand(node: Node) -> Node | None:
    """`x`, if the node is the decomposition of `isfinite(x)`: `(x == x) * (abs(x) != inf)`."""
    if packet(node) not in _CONNECTIVES[True]:
        return None
    operands: Any = node.args
    if [packet(operand) for operand in operands] != [aten.eq, aten.ne]:
        return None
    (x, same), (magnitude, limit) = operands[0].args, operands[1].args
    matches = x is same and limit == math.inf and packet(magnitude) is aten.abs
    return x if matches and magnitude.args[0] is x and x.meta["val"].is_floating_point() else None


def overflow_threshold(dtype: torch.dtype) -> float:
    """The least magnitude that a kernel can hold in a register and yet store as infinity."""
    if dtype not in HALF:
        return math.inf
    info = torch.finfo(dtype)
    return info.max + 2 ** math.floor(math.log2(info.max)) * info.eps / 2


def logic_nodes(node: Node) -> list[Node]:
    """The boolean ops that compute `node`, back to the comparisons that they start from."""
    found: dict[Node, None] = {}
    stack = [node]
    while stack:
        node = stack.pop()
        if node not in found and is_bool(node) and is_pointwise(node) and not node.is_impure():
            found[node] = None
            if not finite_operand(node):
                stack += node.all_input_nodes
    return list(found)


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())
