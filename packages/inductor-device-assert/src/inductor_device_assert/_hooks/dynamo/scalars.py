"""Python scalars that come from a tensor stay tensors, for as long as only checks use them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch._dynamo.variables import ConstantVariable, SymNodeVariable, TensorVariable
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.lazy import LazyCache, LazyVariableTracker
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..patches import Function
from ..shards import is_sharded
from .speculation import Attempt, is_undecided

_WIDE = {bool: torch.int64, int: torch.int64, float: torch.float64}
_COMPARISONS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
_ARITHMETIC = {0: operator.add, 5: operator.mul, 10: operator.sub, 11: operator.truediv}
"""By the argument of `BINARY_OP`."""


class _NoValue(LazyCache):
    def __init__(self, attempt: Attempt) -> None:
        self.attempt, self.vt = attempt, None

    def realize(self) -> NoReturn:
        self.attempt.give_up()

    value: Any = property(realize)


class Scalar(LazyVariableTracker):
    """Dynamo realizes a lazy variable to do anything with it. Realizing this gives it up.

    With no `kind`, only the truth of the Python value is known, and `tensor` holds that.
    """

    _nonvar_fields = {"tensor", "kind", "attempt", *LazyVariableTracker._nonvar_fields}  # noqa: RUF012

    def __init__(self, tensor: Any, kind: type | None, attempt: Attempt) -> None:
        super().__init__(_NoValue(attempt))
        self.tensor, self.kind, self.attempt = tensor, kind, attempt

    def lazy_isinstance(self, cls: Any) -> bool:
        """Whatever stock would have made of it, it is no module or list."""
        could_be = (ConstantVariable, SymNodeVariable, TensorVariable)
        return self.attempt.give_up() if any(issubclass(kind, cls) for kind in could_be) else False

    def peek_type(self) -> type:
        return self.kind or self.attempt.give_up()

    def __repr__(self) -> str:
        return f"Scalar({self.tensor})"

    __str__ = __repr__


def call(tx: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Add a call to the graph. Arguments are Dynamo's variables, or constants."""

    def proxy(arg: Any) -> Any:
        return arg.as_proxy() if hasattr(arg, "as_proxy") else arg

    named = {name: proxy(arg) for name, arg in kwargs.items()}
    node = tx.output.create_proxy("call_function", function, tuple(map(proxy, args)), named)
    return wrap_fx_proxy(tx, node)


def example(variable: Any) -> Any:
    return variable.as_proxy().node.meta["example_value"]


def is_single(variable: Any) -> bool:
    """The truth of any other tensor is an error, which is left to Python."""
    return variable.is_tensor() and statically_known_true(example(variable).numel() == 1)


def depends_on_data(variable: Any) -> bool:
    if type(variable) is Scalar or variable.is_tensor():
        return True
    return isinstance(variable, SymNodeVariable) and is_undecided(variable.sym_num)


def has_truth(variable: Any) -> bool:
    return type(variable) is Scalar or isinstance(variable, SymNodeVariable) or is_single(variable)


def truth(tx: Any, variable: Any, want: bool = True) -> Any:
    """A tensor of one element, which is true if `bool(variable)` is `want`."""
    if type(variable) is Scalar:
        variable = variable.tensor
    elif not variable.is_tensor():
        variable = call(tx, torch.scalar_tensor, variable)
    if is_sharded(example(variable)):  # Eager tests the local value too.
        variable = variable.call_method(tx, "to_local", [], {})
    return variable if want else call(tx, torch.logical_not, variable)


def item(tx: Any, attempt: Attempt, tensor: Any) -> Scalar:
    value = example(tensor)
    if value.is_complex() or value.dtype == torch.uint64:
        attempt.give_up()
    kind = bool if value.dtype == torch.bool else float if value.is_floating_point() else int
    attempt.is_integer = kind is int
    return Scalar(tensor, kind, attempt)


def widened(tx: Any, scalar: Scalar, kind: type | None = None) -> Any:
    """The tensor at the precision in which Python would compute."""
    if scalar.kind is None:
        scalar.attempt.give_up()
    return call(tx, torch.ops.aten.to.dtype, scalar.tensor, _WIDE[kind or scalar.kind])


def _operands(tx: Any, count: int) -> tuple[Scalar, list[Any]] | None:
    """Pop the operands if one is a `Scalar`. The others become Python numbers, or symbols."""
    scalar = next((operand for operand in tx.stack[-count:] if type(operand) is Scalar), None)
    if scalar is None:
        return None
    operands = []
    for operand in tx.popn(count):
        if type(operand) is not Scalar and not isinstance(operand, SymNodeVariable):
            operand = operand.as_python_constant() if operand.is_python_constant() else None
            if type(operand) not in _WIDE or (type(operand) is int and abs(operand) >= 2**62):
                scalar.attempt.give_up()
        operands.append(operand)
    return scalar, operands


def _kind(operand: Any) -> type | None:
    if type(operand) is Scalar:
        return operand.kind
    return operand.python_type() if isinstance(operand, SymNodeVariable) else type(operand)


def _in_python(tx: Any, function: Any, operands: list[Any]) -> tuple[Any, type]:
    kind = float if function is operator.truediv or float in map(_kind, operands) else int
    operands = [widened(tx, x, kind) if type(x) is Scalar else x for x in operands]
    return call(tx, function, *operands), kind


def compare(original: Function, tx: Any, instruction: Any) -> None:
    if (popped := _operands(tx, 2)) is None:
        return original(tx, instruction)
    (scalar, (left, right)), name = popped, _COMPARISONS[instruction.argval]
    if left is not scalar:
        left, right, name = right, left, _MIRRORED[name]
    if scalar.kind and type(right) in _WIDE:
        bound = _same_bound(name, right, example(scalar.tensor).dtype)
        if bound is not None:
            result = call(tx, getattr(operator, name), scalar.tensor, bound)
            return tx.push(Scalar(result, bool, scalar.attempt))
    result, _ = _in_python(tx, getattr(operator, name), [left, right])
    return tx.push(Scalar(result, bool, scalar.attempt))


def _same_bound(comparison: str, bound: float, dtype: torch.dtype) -> float | None:
    """A bound that the dtype holds exactly, and that splits its values as the given one does."""
    if not dtype.is_floating_point:
        limits = None if dtype == torch.bool else torch.iinfo(dtype)
        return (
            bound if limits and type(bound) is int and limits.min <= bound <= limits.max else None
        )
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        near = torch.tensor(bound, dtype=dtype, device="cpu")
        if near.item() == bound:
            return bound
        if comparison in ("eq", "ne") or dtype.itemsize == 1:
            return None
        round_down = comparison in ("gt", "le")
        if (near.item() > bound) == round_down:
            near = near.nextafter(torch.full_like(near, -math.inf if round_down else math.inf))
        return near.item()


def arithmetic(original: Function, tx: Any, instruction: Any) -> None:
    function = _ARITHMETIC.get(instruction.arg)
    if function is None or (popped := _operands(tx, 2)) is None:
        return original(tx, instruction)
    scalar, operands = popped
    if function is operator.truediv and not (type(operands[1]) in _WIDE and operands[1]):
        scalar.attempt.give_up()  # Python could raise ZeroDivisionError.
    return tx.push(Scalar(*_in_python(tx, function, operands), scalar.attempt))


def negative(original: Function, tx: Any, instruction: Any) -> None:
    if (popped := _operands(tx, 1)) is None:
        return original(tx, instruction)
    return tx.push(Scalar(*_in_python(tx, operator.neg, popped[1]), popped[0].attempt))


def _test(function: Any, tx: Any, scalar: Scalar) -> Scalar:
    if scalar.kind is None:
        scalar.attempt.give_up()
    return Scalar(call(tx, function, scalar.tensor), bool, scalar.attempt)


def _convert(kind: type, tx: Any, scalar: Scalar) -> Scalar:
    if scalar.kind is kind:
        return scalar
    if kind is bool:
        return Scalar(
            call(tx, torch.ops.aten.to.dtype, scalar.tensor, torch.bool), bool, scalar.attempt
        )
    if scalar.kind is float:
        scalar.attempt.give_up()  # `int` raises for NaN.
    return Scalar(widened(tx, scalar, kind), kind, scalar.attempt)


def _abs(tx: Any, scalar: Scalar) -> Scalar:
    if scalar.kind is float:
        return Scalar(call(tx, torch.abs, scalar.tensor), float, scalar.attempt)
    return Scalar(*_in_python(tx, operator.abs, [scalar]), scalar.attempt)


FUNCTIONS: dict[Any, Callable[[Any, Scalar], Scalar]] = {
    **{kind: partial(_convert, kind) for kind in _WIDE},
    math.isnan: partial(_test, torch.isnan),
    math.isinf: partial(_test, torch.isinf),
    math.isfinite: partial(_test, torch.isfinite),
    abs: _abs,
}
"""Python's functions of one number. All but `abs` take a tensor for a number, too."""


def equal(tx: Any, attempt: Attempt, a: Any, b: Any) -> Any:
    if example(a).device != example(b).device:
        attempt.give_up()
    if example(a).shape != example(b).shape:
        return ConstantVariable.create(False)
    return Scalar(call(tx, torch.all, call(tx, torch.eq, a, b)), bool, attempt)


def allclose(tx: Any, attempt: Attempt, *args: Any, **kwargs: Any) -> Scalar:
    return Scalar(call(tx, torch.all, call(tx, torch.isclose, *args, **kwargs)), bool, attempt)


def is_nonzero(tx: Any, attempt: Attempt, tensor: Any) -> Scalar:
    return _convert(bool, tx, item(tx, attempt, tensor))
