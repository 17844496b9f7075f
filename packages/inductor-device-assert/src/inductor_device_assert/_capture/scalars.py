"""Python scalars that come from a tensor stay tensors, for as long as only checks use them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import sympy
import torch
from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables import (
    ConstantVariable,
    SymNodeVariable,
    TensorVariable,
    UserFunctionVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.lazy import LazyCache, LazyVariableTracker
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from .._install.patches import Function
from .._ir.shards import is_sharded
from . import integers, substitutes
from .trace import Attempt, current

_NUMBERS = (bool, int, float)
_MAX_BITS = 512
_COMPARISONS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
_MIRRORED = {"lt": "gt", "le": "ge", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}
_ARITHMETIC = {0: "add", 5: "mul", 10: "sub", 11: "truediv"}
_ARITHMETIC |= {13 + number: name for number, name in _ARITHMETIC.items()}
"""By the argument of `BINARY_OP`. The later ones are `+=` and the like."""


class _NoValue(LazyCache):
    def __init__(self, attempt: Attempt) -> None:
        self.attempt, self.vt = attempt, None

    def realize(self) -> NoReturn:
        self.attempt.give_up()

    value: Any = property(realize)


class Scalar(LazyVariableTracker):
    """A Python scalar that is still a tensor. It poses as one of Dynamo's lazy variables, which
    are realized before any use. So a use that has no hook here restarts the trace without it.

    With no `kind`, only the truth of the Python value is known, and `tensor` holds that. After
    integer arithmetic, `tensor` is a tuple of digits with `bits`, as in `integers`.
    """

    _nonvar_fields = {"tensor", "kind", "attempt", *LazyVariableTracker._nonvar_fields}  # noqa: RUF012

    def __init__(
        self, tensor: VariableTracker, kind: type | None, attempt: Attempt, bits: int = 0
    ) -> None:
        super().__init__(_NoValue(attempt))
        self.tensor, self.kind, self.attempt = tensor, kind, attempt
        self.bits = bits or 8 * example(tensor).itemsize

    def lazy_isinstance(self, cls: Any) -> bool:
        """Whatever stock would have made of it, it is no module or list."""
        could_be = (ConstantVariable, SymNodeVariable, TensorVariable)
        return self.attempt.give_up() if any(issubclass(kind, cls) for kind in could_be) else False

    def peek_type(self) -> type:
        return self.kind or self.attempt.give_up()

    def __repr__(self) -> str:
        return f"Scalar({self.tensor})"

    __str__ = __repr__


def call(tx: Translator, function: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """Add a call to the graph. Arguments are Dynamo's variables, or constants."""

    def proxy(arg: object) -> Any:
        arg = arg.tensor if type(arg) is Scalar else arg
        return arg.as_proxy() if hasattr(arg, "as_proxy") else arg

    named = {name: proxy(arg) for name, arg in kwargs.items()}
    node = tx.output.create_proxy("call_function", function, tuple(map(proxy, args)), named)
    return wrap_fx_proxy(tx, node)


def inline(tx: Translator, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Have Dynamo trace one of the `substitutes`."""
    return tx.inline_user_function_return(UserFunctionVariable(function), args, kwargs)


def example(variable: Any) -> Any:
    return variable.as_proxy().node.meta["example_value"]


def is_single(variable: VariableTracker) -> bool:
    """The truth of any other tensor is an error, which is left to Python."""
    return variable.is_tensor() and statically_known_true(example(variable).numel() == 1)


def is_undecided(symbol: Any) -> bool:
    """Whether the truth of a symbolic number depends on a tensor's contents."""
    if not free_unbacked_symbols(symbol):
        return False
    node = symbol.node
    holds = node.expr if isinstance(symbol, torch.SymBool) else sympy.Ne(node.expr, 0)
    return node.shape_env._maybe_evaluate_static(holds) is None


def depends_on_data(variable: VariableTracker) -> bool:
    if type(variable) is Scalar or variable.is_tensor():
        return True
    return isinstance(variable, SymNodeVariable) and is_undecided(variable.sym_num)


def has_truth(variable: VariableTracker) -> bool:
    return type(variable) is Scalar or isinstance(variable, SymNodeVariable) or is_single(variable)


def truth(tx: Translator, variable: VariableTracker, want: bool = True) -> Any:
    """A tensor of one element, which is true if `bool(variable)` is `want`."""
    if type(variable) is Scalar:
        is_digits = not variable.tensor.is_tensor()
        variable = call(tx, integers.sign, *_sized(variable)) if is_digits else variable.tensor
    elif not variable.is_tensor():
        variable = call(tx, torch.scalar_tensor, variable, dtype=torch.float64)
    if is_sharded(example(variable)):  # Eager tests the local value too.
        variable = variable.call_method(tx, "to_local", [], {})
    return variable if want else call(tx, torch.logical_not, variable)


def item(tx: Translator, attempt: Attempt, tensor: VariableTracker) -> Scalar:
    value = example(tensor)
    if value.is_complex() or value.dtype == torch.uint64:
        attempt.give_up(f"it takes a {value.dtype} from a tensor")
    kind = bool if value.dtype == torch.bool else float if value.is_floating_point() else int
    attempt.is_integer = kind is int
    # A number does not change when its tensor is written to. Inductor drops the copy.
    return Scalar(call(tx, torch.clone, tensor), kind, attempt)


def _operands(tx: Translator, count: int) -> tuple[Attempt, list[Any]] | None:
    """Pop the operands if one is a `Scalar`. The others become Python numbers, or `Scalar`s."""
    scalar = next((operand for operand in tx.stack[-count:] if type(operand) is Scalar), None)
    if scalar is None:
        return None
    return scalar.attempt, [_number(tx, scalar, operand) for operand in tx.popn(count)]


def _number(tx: Translator, beside: Any, operand: Any) -> Any:
    if type(operand) is Scalar:
        return operand if operand.kind else operand.attempt.give_up()
    if isinstance(operand, SymNodeVariable):
        kind, symbol = operand.python_type(), operand.sym_num
        # The comparisons add a guard. An argument that Dynamo has made dynamic can be any int.
        is_argument = kind is int and not (free_unbacked_symbols(symbol) or current().is_exporting)
        if not is_argument or -(2**63) <= symbol < 2**63:
            dtype = {bool: torch.bool, int: torch.int64, float: torch.float64}[kind]
            first = beside.tensor if beside.tensor.is_tensor() else beside.tensor.items[0]
            tensor = call(tx, torch.scalar_tensor, operand, dtype=dtype, device=first.device)
            return Scalar(tensor, kind, beside.attempt)
        return int(symbol)
    value = operand.as_python_constant() if operand.is_python_constant() else None
    if type(value) not in _NUMBERS or (type(value) is int and value.bit_length() > _MAX_BITS):
        beside.attempt.give_up()
    return value


def _kind(number: object) -> type | None:
    return number.kind if type(number) is Scalar else type(number)


def _sized(integer: Any) -> tuple[Any, int]:
    return integer, integer.bits if type(integer) is Scalar else integer.bit_length()


def _as_float(tx: Translator, number: Any) -> Any:
    if type(number) is not Scalar:
        return float(number)
    if number.tensor.is_tensor():
        return call(tx, torch.ops.aten.to.dtype, number, torch.float64)
    return call(tx, integers.to_float, *_sized(number))


def _calculate(tx: Translator, attempt: Attempt, name: str, a: object, b: object) -> Scalar:
    if name == "truediv" or float in (_kind(a), _kind(b)):
        result = call(tx, getattr(operator, name), _as_float(tx, a), _as_float(tx, b))
        return Scalar(result, float, attempt)
    if (bits := integers.result_bits(name, _sized(a)[1], _sized(b)[1])) > _MAX_BITS:
        attempt.give_up(f"it computes an integer that may have more than {_MAX_BITS} bits")
    return Scalar(call(tx, integers.arithmetic, name, *_sized(a), *_sized(b)), int, attempt, bits)


def arithmetic(original: Function, tx: Translator, instruction: Instruction) -> None:
    name = _ARITHMETIC.get(instruction.arg or 0)
    if name is None or (popped := _operands(tx, 2)) is None:
        return original(tx, instruction)
    attempt, (a, b) = popped
    if name == "truediv" and (type(b) is Scalar or not b):
        attempt.give_up("it divides by a number that may be zero")
    return tx.push(_calculate(tx, attempt, name, a, b))


def negative(original: Function, tx: Translator, instruction: Instruction) -> None:
    if (popped := _operands(tx, 1)) is None:
        return original(tx, instruction)
    return tx.push(_calculate(tx, popped[0], "mul", popped[1][0], -1))


def compare(original: Function, tx: Translator, instruction: Instruction) -> None:
    if (popped := _operands(tx, 2)) is None:
        return original(tx, instruction)
    (attempt, (a, b)), name = popped, _COMPARISONS[instruction.argval]
    if type(a) is not Scalar:
        a, b, name = b, a, _MIRRORED[name]
    is_plain = all(x.tensor.is_tensor() for x in (a, b) if type(x) is Scalar)
    bound = None
    if is_plain and type(b) is not Scalar:
        bound = _same_bound(name, b, example(a.tensor).dtype)
    if bound is not None:
        b = bound
    elif _kind(a) is float and _kind(b) is float:
        a, b = _as_float(tx, a), _as_float(tx, b)
    elif _kind(b) is float:
        a, b = call(tx, integers.minus_float, *_sized(a), _as_float(tx, b)), 0
    elif _kind(a) is float:
        a, b, name = (
            call(tx, integers.minus_float, *_sized(b), _as_float(tx, a)),
            0,
            _MIRRORED[name],
        )
    elif is_plain and type(b) is Scalar:
        a, b = (call(tx, torch.ops.aten.to.dtype, x, torch.int64) for x in (a, b))
    else:
        a, b = truth(tx, _calculate(tx, attempt, "sub", a, b)), 0
    return tx.push(Scalar(call(tx, getattr(operator, name), a, b), bool, attempt))


def _same_bound(comparison: str, bound: float, dtype: torch.dtype) -> float | None:
    """A bound that the dtype holds exactly, and that splits its values as the given one does."""
    if not dtype.is_floating_point:
        limits = None if dtype == torch.bool else torch.iinfo(dtype)
        return (
            bound if limits and type(bound) is int and limits.min <= bound <= limits.max else None
        )
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        near = torch.tensor(float(bound), dtype=dtype, device="cpu")
        if near.item() == bound:
            return near.item()
        if comparison in ("eq", "ne") or dtype.itemsize == 1:
            return None
        round_down = comparison in ("gt", "le")
        if (near.item() > bound) == round_down:
            near = near.nextafter(torch.full_like(near, -math.inf if round_down else math.inf))
        return near.item()


def _test(function: Any, tx: Translator, scalar: Scalar) -> Scalar:
    tensor = scalar if scalar.peek_type() is float else _as_float(tx, scalar)
    return Scalar(call(tx, function, tensor), bool, scalar.attempt)


def _convert(kind: type, tx: Translator, scalar: Scalar) -> Scalar:
    if scalar.kind is kind:
        return scalar
    if kind is bool:
        tensor = call(tx, torch.ops.aten.to.dtype, truth(tx, scalar), torch.bool)
    elif scalar.peek_type() is float:  # A float64 holds the result exactly, whatever its size.
        inline(tx, substitutes.require_integer, [ConstantVariable.create(""), scalar], {})
        scalar.attempt.is_truncated, kind = True, float
        tensor = call(tx, torch.trunc, _as_float(tx, scalar))
    elif kind is float:
        tensor = _as_float(tx, scalar)
    else:
        tensor = call(tx, torch.ops.aten.to.dtype, scalar, torch.int8)
    return Scalar(tensor, kind, scalar.attempt)


def _abs(tx: Translator, scalar: Scalar) -> Scalar:
    if scalar.peek_type() is float:
        return Scalar(call(tx, torch.abs, scalar), float, scalar.attempt)
    sign = Scalar(call(tx, integers.sign, *_sized(scalar)), int, scalar.attempt, bits=1)
    return _calculate(tx, scalar.attempt, "mul", scalar, sign)


FUNCTIONS: dict[Any, Callable[[Translator, Scalar], Scalar]] = {
    **{kind: partial(_convert, kind) for kind in _NUMBERS},
    math.isnan: partial(_test, torch.isnan),
    math.isinf: partial(_test, torch.isinf),
    math.isfinite: partial(_test, torch.isfinite),
    abs: _abs,
}
"""Python's functions of one number. All but `abs` take a tensor for a number, too."""


def equal(tx: Translator, attempt: Attempt, a: Any, b: Any) -> Any:
    if example(a).device != example(b).device:
        attempt.give_up("it compares tensors on two devices")
    if example(a).shape != example(b).shape:
        return ConstantVariable.create(False)
    return Scalar(call(tx, torch.all, call(tx, torch.eq, a, b)), bool, attempt)


def allclose(tx: Translator, attempt: Attempt, *args: object, **kwargs: object) -> Scalar:
    return Scalar(call(tx, torch.all, call(tx, torch.isclose, *args, **kwargs)), bool, attempt)


def is_nonzero(tx: Translator, attempt: Attempt, tensor: VariableTracker) -> Scalar:
    return _convert(bool, tx, item(tx, attempt, tensor))
