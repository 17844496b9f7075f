"""`check`: an elementwise assert that shows the first bad value."""

from __future__ import annotations

import torch

from .._ir.message import fill
from .._ir.op import CHECK
from .._ir.shards import local_parts
from .._runtime import eager  # noqa: F401  It implements the op.


def _is_exporting() -> bool:
    """Dynamo calls this rather than trace it. Up to torch 2.16 it lists torch's as always true."""
    return torch.compiler.is_exporting()


for _function in (fill, _is_exporting):  # `assume_constant_result` would import Dynamo.
    vars(_function)["_dynamo_marked_constant"] = True


def check(cond: torch.Tensor | bool, message: str = "check failed", /, **values: object) -> None:
    """Raise `DeviceAssertionError` unless every element of `cond` is true.

    The error's `index` is the first false element, in row-major order, and its `values` are those
    of the keyword arguments there. They also fill the message's `{name}` fields. A value is a
    tensor that broadcasts to `cond`, a number or a string. `python -O` leaves the check in.

    >>> check(torch.tensor([1, -2]) > 0, "got {x}", x=torch.tensor([1, -2]))
    Traceback (most recent call last):
    inductor_device_assert.DeviceAssertionError: got -2
    """
    if not isinstance(message, str):
        raise TypeError(f"check() takes a str as its message, not {type(message).__name__}")
    if isinstance(cond, (bool, torch.SymBool)):
        cond = torch.full((), cond, dtype=torch.bool)
    if not isinstance(cond, torch.Tensor) or cond.dtype != torch.bool:
        given = cond.dtype if isinstance(cond, torch.Tensor) else type(cond).__name__
        raise TypeError(f"check() takes a condition of dtype torch.bool, not {given}")
    texts = {name: value for name, value in values.items() if isinstance(value, str)}
    tensors = {
        name: _as_tensor(name, value, cond) for name, value in values.items() if name not in texts
    }
    if _is_exporting():  # Plain ATen has no way to show a value.
        torch._assert_async(cond.all(), fill(message, dict.fromkeys(tensors), texts))
    else:
        cond, *shown = local_parts(cond, *tensors.values())
        CHECK(cond, shown, message, [*tensors, *texts], list(texts.values()))


def _as_tensor(name: str, value: object, cond: torch.Tensor) -> torch.Tensor:
    if isinstance(value, (bool, int, float, torch.SymInt, torch.SymFloat)):
        dtype = torch.float64 if isinstance(value, (float, torch.SymFloat)) else torch.int64
        dtype = torch.bool if isinstance(value, bool) else dtype
        value = torch.full((), value, dtype=dtype, device=cond.device)
    if not isinstance(value, torch.Tensor) or value.is_complex():
        raise TypeError(f"check() can show a real tensor, a number or a str, but not {name}")
    sizes = zip(reversed(value.shape), reversed(cond.shape), strict=False)
    if value.ndim > cond.ndim or any(size != full and size != 1 for size, full in sizes):
        raise ValueError(
            f"check() can't broadcast {name}, of shape {tuple(value.shape)}, "
            f"to the condition's shape {tuple(cond.shape)}"
        )
    return value.detach().to(cond.device).expand(cond.shape)
