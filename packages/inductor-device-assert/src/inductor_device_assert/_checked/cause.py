"""Follow one bad element back through a second run's ops, to where it began."""

from __future__ import annotations

import bisect
import cmath
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .._ir.fx import named
from .._ir.place import Place
from .floats import first_true, widened
from .tracer import Op, Tracer, Value, written_by

Index = tuple[int, ...]
Inputs = list[tuple[str, torch.Tensor]]
"""The tensors from before the run, with the names that the user knows."""


@dataclass
class Element:
    value: Value
    index: Index
    op: Op | None = None
    """The op whose result it is. An input has none."""

    @property
    def number(self) -> Any:
        return widened(self.value.tensor[self.index]).item()

    @property
    def is_nan(self) -> bool:
        return cmath.isnan(self.number)


@dataclass
class Cause:
    message: str
    place: Place
    index: Index | None
    op: Op | None
    """The op that made the element, or else the first to read it."""
    is_input: bool
    values: dict[str, Any] | None = None
    note: str | None = None
    call: Any = None
    is_mask: bool = False
    """Whether it is an infinity that was put there on purpose."""


def first_bad(value: Value, counts_infinity: bool) -> Element | None:
    x = widened(value.tensor)
    # A mask is `-inf`, so that is the last to be blamed.
    for bad in (x.isnan(), x.isinf() & (x.real > 0), x.isinf())[: 1 + 2 * counts_infinity]:
        if bad.any():
            return Element(value, unravel(first_true(bad), x.shape))
    return None


def unravel(flat: int, shape: Any) -> Index:
    index = []
    for size in reversed(shape):
        flat, position = divmod(flat, size)
        index.append(position)
    return tuple(reversed(index))


def find_cause(tracer: Tracer, symptom: Element, inputs: Inputs) -> Cause:
    path: list[Element] = []
    element: Element | None = symptom
    while element is not None:
        path.insert(0, element := _as_written(tracer, element))
        element = _source(element) if element.op else None
    # An infinity that was put there as a mask is healthy, until some op makes a NaN of it.
    first_nan = next((element for element in path if element.is_nan), None)
    origin = first_nan if first_nan and _is_deliberate(path[0]) else path[0]
    what = "a NaN" if origin.is_nan else "an infinity"

    if (op := origin.op) is None:
        reader = path[1].op if len(path) > 1 else None
        name, index = _input_at(origin, inputs)
        place = reader.written.place if reader else Place()
        cause = Cause(f"{name} holds {what}", place, index, reader, is_input=True)
    else:
        operands, note = _operands(origin)
        overflowed = not origin.is_nan and _has_overflowed(origin, operands)
        verb = "is" if op.written.is_gradient else "produced"
        made = f"overflowed {_dtype(origin)}" if overflowed else f"{verb} {what}"
        message = f"{_name(op)} {made}"
        cause = Cause(message, op.written.place, _users_index(origin), op, False, operands, note)
    cause.is_mask = _is_deliberate(origin)
    if first_nan and first_nan.op and first_nan is not origin:
        cause.message += f", and {_name(first_nan.op)} made that a NaN"
    elif op and not op.written.is_gradient and path[-1].op and path[-1].op.written.is_gradient:
        cause.message += ", which reached the gradients"
    return cause


def _as_written(tracer: Tracer, element: Element) -> Element:
    """The same element of memory, as the result of the last op that wrote it."""
    address = element.value.address(element.index)
    for op in reversed(tracer.writers.get(element.value.key, ())):
        for value in filter(None, op.results):
            is_earlier = value.key == element.value.key and value.time < element.value.time
            if is_earlier and (index := value.index_of(address)) is not None:
                return Element(value, index, op)
    return element


def _source(result: Element) -> Element | None:
    """The bad element of an operand that makes this one bad. None if the op did that itself.

    This runs the op with all but the first few bad elements made harmless, and bisects.
    """
    assert result.op is not None
    operands = [x for x in tree_leaves((result.op.args, result.op.kwargs)) if isinstance(x, Value)]
    parts = {x: _part(x, result) for x in operands}
    suspects: list[tuple[Value, torch.Tensor]] = []
    # A mask is `-inf`, so that is the last to be blamed.
    for is_bad in (torch.isnan, lambda x: x.isinf() & (x.real > 0), torch.isinf):
        for value, (tensor, _) in parts.items():
            seen = [flat for other, flat in suspects if other is value]
            bad = is_bad(widened(tensor)).flatten()
            for flat in seen:
                bad[flat] = False
            if bad.any():
                suspects.append((value, bad.nonzero().flatten()))
    if not suspects:
        return first_bad(result.op.scalar, counts_infinity=False) if result.op.scalar else None

    def outcome(count: int) -> Any:
        tensors = {value: tensor for value, (tensor, _) in parts.items()}
        for value, flat in suspects:
            if len(harmless := flat[max(count, 0) :]):
                x = widened(tensors[value]).flatten().index_fill(0, harmless, 1)
                tensors[value] = x.view(tensors[value].shape).to(value.tensor.dtype)
            count -= len(flat)
        return _run(result, tensors)

    try:
        is_bad_anyway = not cmath.isfinite(without := outcome(0))
        if is_bad_anyway and cmath.isnan(without) == result.is_nan:
            return None

        def spoils(count: int) -> bool:
            number = outcome(count)
            return not cmath.isfinite(number) and (not is_bad_anyway or cmath.isnan(number))

        total = sum(len(flat) for _, flat in suspects)
        at = 0 if spoils(1) else bisect.bisect_left(range(1, total), True, key=spoils)
    except RuntimeError:  # Some kernels insist on the layouts that they were given.
        at = 0
    for value, flat in suspects:  # noqa: B007
        if at < len(flat):
            break
        at -= len(flat)
    tensor, index = parts[value]
    return Element(value, unravel(int(flat[at]), tensor.shape) if index is None else index)


def _is_pointwise(op: Op) -> bool:
    return torch.Tag.pointwise in getattr(op.function, "tags", ()) and len(op.results) <= 2


def _at(tensor: torch.Tensor, index: Index) -> Index:
    """The element of an operand that is broadcast to this one of a result."""
    own = index[len(index) - tensor.ndim :]
    return tuple(at if size > 1 else 0 for at, size in zip(own, tensor.shape, strict=True))


def _one(tensor: torch.Tensor, index: Index) -> torch.Tensor:
    """It keeps a dimension if it had one, as that decides the result's dtype."""
    return tensor[_at(tensor, index)].view([1] * min(tensor.ndim, 1))


def _part(operand: Value, result: Element) -> tuple[torch.Tensor, Index | None]:
    """What the result may depend on, and its index if that is one element."""
    if result.op and _is_pointwise(result.op):
        return _one(operand.tensor, result.index), _at(operand.tensor, result.index)
    return operand.tensor, None


def _run(result: Element, tensors: dict[Value, torch.Tensor]) -> Any:
    """The element, had its op been given these operands."""
    op = result.op
    assert op is not None
    given = op.args, op.kwargs
    if _is_pointwise(op):
        given = tree_map_only(torch.Tensor, lambda x: _one(x, result.index), given)
    given = tree_map_only(Value, tensors.__getitem__, given)
    written = {id(x): x.clone() for x in written_by(op.function, *given)}
    args, kwargs = tree_map_only(torch.Tensor, lambda x: written.get(id(x), x), given)
    results = [*tree_leaves(op.function(*args, **kwargs)), *written.values()]
    tensor = results[op.results.index(result.value)]
    return widened(tensor if _is_pointwise(op) else tensor[result.index]).item()


def _is_deliberate(origin: Element) -> bool:
    if origin.is_nan:
        return False
    if origin.op is None:
        return bool(origin.number.real < 0)
    constants = tree_leaves((origin.op.args, origin.op.kwargs))
    return any(isinstance(x, float) and cmath.isinf(x) for x in constants)


def _has_overflowed(origin: Element, operands: dict[str, Any]) -> bool:
    """The other ways to an infinity are a pole, as in `1 / 0` or `atanh(1)`, and a constant."""
    assert origin.op is not None
    if _is_deliberate(origin) or not operands:
        return False
    is_at_pole = any(abs(number) in (0, 1) for number in operands.values())
    return not (_is_pointwise(origin.op) and is_at_pole)


def _operands(origin: Element) -> tuple[dict[str, Any], str | None]:
    """An elementwise op's operands at the element. For another op, the largest that they hold."""
    op = origin.op
    assert op is not None
    given = named(op.function, op.args, op.kwargs) if hasattr(op.function, "_schema") else {}
    numbers = {}
    for name, operand in given.items():
        name, x = "input" if name == "self" else name, getattr(operand, "tensor", operand)
        if _is_pointwise(op) and isinstance(x, (torch.Tensor, int, float)):
            numbers[name] = widened(_one(x, origin.index)).item() if torch.is_tensor(x) else x
        elif isinstance(operand, Value) and x.numel():
            numbers[name] = widened(x).abs().max().item()
    if _is_pointwise(op):
        listed = ", ".join(f"{name} = {number:g}" for name, number in numbers.items())
        return numbers, f"its operands there: {listed}" if numbers else None
    sizes = " and ".join(f"{number:.1e}" for number in numbers.values())
    return numbers, f"its inputs reach {sizes}" if numbers else None


def _users_index(element: Element) -> Index:
    returned = element.op and element.op.returned
    if returned and returned.key == element.value.key:
        return returned.index_of(element.value.address(element.index)) or element.index
    return element.index


def _input_at(element: Element, inputs: Inputs) -> tuple[str, Index]:
    for name, tensor in inputs:
        value, address = Value(tensor, 0), element.value.address(element.index)
        if value.key == element.value.key and (index := value.index_of(address)) is not None:
            return name, index
    return "a tensor that is no argument, parameter or buffer", element.index


def _name(op: Op) -> str:
    return f"the gradient of {op.written.name}" if op.written.is_gradient else op.written.name


def _dtype(element: Element) -> str:
    return str(element.value.tensor.dtype).removeprefix("torch.")
