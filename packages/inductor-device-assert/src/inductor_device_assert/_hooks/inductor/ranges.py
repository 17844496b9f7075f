"""What values can a node of an ATen graph hold? Enough to prove some checks true.

A floating-point node can always be NaN as well, whatever its range.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import sympy
import torch
from torch._inductor.bounds import ValueRangeAnalysis as Analysis
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ..._capture.conditions import packet

aten, prims = torch.ops.aten, torch.ops.prims

_DEPTH = 24
_ANY_FLOAT: Any = ValueRanges(-sympy.oo, sympy.oo)
_SUBSETS = {aten.alias, aten.amax, aten.amin, aten.clone, aten.embedding, aten.expand, aten.gather}
_SUBSETS |= {aten.index, aten.permute, aten.reshape, aten.select, aten.slice, aten.squeeze}
_SUBSETS |= {aten.unsqueeze, aten.view, prims.rev}
_FIXED: dict[Any, Any] = {
    aten.sigmoid: ValueRanges(0.0, 1.0),
    aten.tanh: ValueRanges(-1.0, 1.0),
    **dict.fromkeys([aten.exp, aten.sqrt, aten.relu, aten.abs], ValueRanges(0.0, sympy.oo)),
}
_INTEGER: dict[Any, Callable[..., Any]] = {
    aten.add: Analysis.add,
    aten.sub: Analysis.sub,
    aten.mul: Analysis.mul,
    aten.neg: Analysis.neg,
    aten.abs: Analysis.abs,
    aten.minimum: Analysis.minimum,
    aten.maximum: Analysis.maximum,
    aten.clamp_max: Analysis.minimum,
    aten.clamp_min: Analysis.maximum,
    aten.relu: lambda x: Analysis.maximum(x, ValueRanges.wrap(0)),
}
_COMPARISONS = {getattr(aten, name): name for name in ("lt", "le", "gt", "ge", "eq", "ne")}


class Ranges:
    def __init__(self) -> None:
        self._known: dict[Node, Any] = {}

    def truth(self, node: Any, depth: int = _DEPTH) -> bool | None:
        """The truth value that every element of the node has, if that can be proved."""
        op = packet(node)
        if not isinstance(node, Node) or depth == 0 or node.meta["val"].dtype != torch.bool:
            return None
        if op in _COMPARISONS:
            return self._compare(_COMPARISONS[op], *node.args[:2])
        if op in (aten.logical_not, aten.bitwise_not):
            inner = self.truth(node.args[0], depth - 1)
            return None if inner is None else not inner
        if op in (aten.logical_and, aten.bitwise_and, aten.logical_or, aten.bitwise_or):
            decisive = op in (aten.logical_or, aten.bitwise_or)
            sides = {self.truth(side, depth - 1) for side in node.args}
            return decisive if decisive in sides else None if None in sides else not decisive
        return bool(node.args[1]) if op is aten.full and isinstance(node.args[1], int) else None

    def _compare(self, name: str, left: Any, right: Any) -> bool | None:
        if name == "lt" and _is_below(left, right):
            return True
        dtype, a, b = left.meta["val"].dtype, self.of(left), self.of(right)
        if dtype.is_complex or (not isinstance(right, Node) and not _holds_exactly(dtype, right)):
            return None
        other = getattr(right.meta["val"], "dtype", dtype) if isinstance(right, Node) else dtype
        if other != dtype or (not dtype.is_floating_point and b not in _of_dtype(dtype)):
            return None
        result = getattr(Analysis, name)(a, b)
        if not result.is_singleton() or (
            dtype.is_floating_point and bool(result.lower) != (name == "ne")
        ):
            return None  # With a NaN, every comparison but `!=` is false.
        return bool(result.lower)

    def of(self, node: Any, depth: int = _DEPTH) -> Any:
        if not isinstance(node, Node):
            is_nan = node != node
            return _ANY_FLOAT if is_nan else ValueRanges.wrap(node + 0)  # A bool counts as an int.
        value: Any = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            return bound_sympy(value.node.expr, value.node.shape_env.var_to_range)  # type: ignore[union-attr]
        if not isinstance(value, torch.Tensor):
            return _ANY_FLOAT
        if node not in self._known:
            whole = _of_dtype(value.dtype)
            found = self._derive(node, lambda x: self.of(x, depth - 1)) if depth else None
            fits = found is not None and found.is_int == whole.is_int and found in whole
            self._known[node] = found if fits else whole  # Integers wrap around.
        return self._known[node]

    def _derive(self, node: Node, of: Callable[[Any], Any]) -> Any:
        op, dtype = packet(node), node.meta["val"].dtype
        args: Any = node.args
        if any(user.is_impure() and user.op != "output" for user in node.users):
            return None  # It may be written to in place.
        if op in _SUBSETS:
            return of(args[0])
        if dtype.is_floating_point:
            return _FIXED.get(op)
        if op is prims.iota:
            count = of(args[0]) & ValueRanges(0, 2**48)  # No tensor is longer.
            last = Analysis.mul(Analysis.sub(count, of(1)), of(node.kwargs["step"]))
            return Analysis.add(of(node.kwargs["start"]), last | of(0))
        if op in (aten.argmax, aten.argmin) and len(args) > 1 and args[1] is not None:
            size = args[0].meta["val"].shape[args[1]]
            return ValueRanges(0, size - 1) if isinstance(size, int) and size else None
        operands = [
            of(arg)
            for arg in (args[1:] if op is aten.where else args)
            if isinstance(arg, (Node, int, float))
        ]
        if node.kwargs or not all(operand.is_int for operand in operands):
            return None
        if op in (prims.convert_element_type, aten.where) and dtype != torch.bool:
            return reduce(operator.or_, operands)
        if op is aten.remainder and operands[1].lower > 0:
            return ValueRanges(0, operands[1].upper - 1)
        if op is aten.bitwise_and and operands[1].lower >= 0:
            return ValueRanges(0, operands[1].upper)
        return _INTEGER[op](*operands) if op in _INTEGER and dtype != torch.bool else None


def _is_below(left: Any, right: Any) -> bool:
    """`arange(n) < n` and `i % n < n`, whatever `n` is."""
    while packet(left) in _SUBSETS:
        left = left.args[0]
    if packet(left) is prims.iota and (left.kwargs["start"], left.kwargs["step"]) == (0, 1):
        end = left.args[0]
    elif packet(left) is aten.remainder:
        end = left.args[1]
    else:
        return False
    end, limit = (x.meta["val"] if isinstance(x, Node) else x for x in (end, right))
    if not all(isinstance(x, (int, torch.SymInt)) for x in (end, limit)):
        return False
    if left.meta["val"].dtype != torch.int64 or any(user.is_impure() for user in left.users):
        return False
    return statically_known_true(end > 0) and statically_known_true(end <= limit)


def _holds_exactly(dtype: torch.dtype, number: Any) -> bool:
    """torch converts a Python number to the tensor's dtype before it compares."""
    return number in (-1, 0, 1) or (type(number) is int and not dtype.is_floating_point)


def _of_dtype(dtype: torch.dtype) -> Any:
    if dtype.is_floating_point or dtype.is_complex:
        return _ANY_FLOAT
    if dtype == torch.bool:
        return ValueRanges(0, 1)
    return ValueRanges(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
