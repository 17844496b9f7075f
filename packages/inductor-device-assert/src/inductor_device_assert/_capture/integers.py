"""Python's integer arithmetic, which never overflows, in int64 tensors.

A number is a Python int, a tensor of one element, or a tuple of such tensors that are its digits
from the lowest up. Only the last digit has a sign. Each number comes with `bits`: its magnitude is
at most `2**bits`. Dynamo's graph calls these functions, and they trace to a few scalar ops.
"""

from __future__ import annotations

import operator
from itertools import zip_longest
from typing import Any

import torch

_BITS = 26
"""Two digits fit a float64 exactly, and the sum of many of their products fits an int64."""
_MASK = (1 << _BITS) - 1


def arithmetic(name: str, a: object, a_bits: int, b: object, b_bits: int) -> tuple[Any, ...]:
    """`name` is "add", "sub" or "mul"."""
    left, right = _digits(a, a_bits), _digits(b, b_bits)
    if name == "mul":
        pairs = [(i + j, x * y) for i, x in enumerate(left) for j, y in enumerate(right)]
        sums = [sum(p for at, p in pairs if at == k) for k in range(len(left) + len(right) - 1)]
    else:
        sums = [getattr(operator, name)(x, y) for x, y in zip_longest(left, right, fillvalue=0)]
    sums += [0] * (result_bits(name, a_bits, b_bits) // _BITS + 1 - len(sums))
    for k in range(len(sums) - 1):
        sums[k], sums[k + 1] = sums[k] & _MASK, sums[k + 1] + (sums[k] >> _BITS)
    return tuple(sums)


def result_bits(name: str, a_bits: int, b_bits: int) -> int:
    return a_bits + b_bits if name == "mul" else max(a_bits, b_bits) + 1


def sign(a: object, bits: int) -> torch.Tensor:
    *low, top = _digits(a, bits)
    return torch.where(top != 0, top, sum(low)).sign()


def to_float(a: object, bits: int) -> Any:
    return sum(_halves(a, bits))


def minus_float(a: object, bits: int, b: object) -> Any:
    """A float with the sign of `a - b`. Python compares an int with a float without rounding it."""
    high, low = _halves(a, bits)
    rounded = high + low
    return (rounded - b) + ((high - rounded) + low)


def _halves(a: object, bits: int) -> tuple[Any, Any]:
    """Two floats that add up to the number, exactly if it is below 2**104."""
    floats = [x.double() if torch.is_tensor(x) else float(x) for x in _digits(a, bits)]
    high: Any = 0.0
    for digit in reversed(floats[2:]):
        high = high * 2.0**_BITS + digit
    return high * 2.0 ** (2 * _BITS), floats[0] + sum(floats[1:2]) * 2.0**_BITS


def _digits(a: Any, bits: int) -> tuple[Any, ...]:
    if isinstance(a, tuple):
        return a
    a, count = a.long() if torch.is_tensor(a) else int(a), bits // _BITS
    return (*((a >> _BITS * k) & _MASK for k in range(count)), a >> _BITS * count)
