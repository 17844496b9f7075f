"""A module's buffer, and a copy of many such in one tensor."""

from __future__ import annotations

from typing import Any, TypeGuard

import torch
from torch import nn

from .floats import is_inexact

_FLOATS = {torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble}


class Slot:
    """A name in a module's `_buffers`, and what it held. That may be None."""

    __slots__ = ("buffers", "first", "is_replaced", "module", "name", "shape", "tensor")

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.buffers, self.name = module, module._buffers, name
        self.tensor: Any = self.buffers[name]
        self.shape: Any = self.tensor.shape if can_copy(self.tensor) else None
        self.is_replaced = False
        """Whether it holds another kind of tensor that is to stay, as after `half()`."""
        self.first = self.state()

    def key(self) -> object:
        return id(self.buffers), self.name

    def held(self) -> Any:
        return self.buffers.get(self.name)

    def state(self) -> object:
        x: Any = self.buffers.get(self.name)
        return id(x), x is self.tensor and self.shape is not None and x._version

    def seems_constant(self) -> bool:
        """Batch norm writes with no new version, but its buffers are persistent."""
        return self.name in self.module._non_persistent_buffers_set and self.state() == self.first

    def now(self) -> torch.Tensor | None:
        """What the module holds, unless that no longer fits the copy."""
        x, old = self.held(), self.tensor
        if self.shape is None or self.is_replaced:
            return None
        is_alike = x is old or (can_copy(x) and (x.dtype, x.device) == (old.dtype, old.device))
        return x if is_alike and x.shape == self.shape else None

    def put_back(self, values: torch.Tensor) -> None:
        if self.tensor.shape != values.shape:
            self.tensor.data = self.tensor.new_empty(values.shape)
        with torch.inference_mode():
            self.tensor.data.copy_(values)


class Group:
    """Buffers of one dtype and device, copied into one flat tensor."""

    def __init__(
        self, slots: list[Slot], values: list[torch.Tensor], ends: dict[object, torch.Tensor]
    ) -> None:
        self.slots, self.copy = slots, joined(values)
        self.key = tuple(map(Slot.key, slots))
        self._earlier = ends.get(self.key)
        self.end = self.copy
        """The values as the step ended."""
        self.resized: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Each buffer of floats that `now` found not to fit its copy, with that copy."""

    def start(self) -> torch.Tensor:
        """What a failure puts back. Code before the step's first call may have written a NaN."""
        copy, earlier = self.copy, self._earlier
        if earlier is None or earlier.shape != copy.shape:
            return copy
        return copy.where(copy - copy == 0, earlier.to(copy))  # `isfinite` takes four kernels.

    def parts(self, flat: torch.Tensor) -> list[torch.Tensor]:
        pairs = zip(
            flat.split([slot.shape.numel() for slot in self.slots]), self.slots, strict=True
        )
        return [x if len(slot.shape) == 1 else x.view(slot.shape) for x, slot in pairs]

    def now(self) -> list[torch.Tensor]:
        """The copy stands in for a buffer that no longer fits it."""
        found: list[Any] = [slot.now() for slot in self.slots]
        self.resized = []
        if any(x is None for x in found):
            for at, (slot, old) in enumerate(zip(self.slots, self.parts(self.copy), strict=True)):
                if found[at] is None:
                    found[at] = old
                    self.resized += [(slot.held(), old)] if may_get_nan(slot.held()) else []
        return found


def can_copy(x: Any) -> TypeGuard[torch.Tensor]:
    if type(x) is not torch.Tensor or x.layout != torch.strided or x.is_nested or x.is_quantized:
        return False
    is_expanded = not x.is_contiguous() and 0 in x.stride()  # It can't be written to.
    return x.numel() > 0 and not (x.is_inference() or x.is_meta or is_expanded)


def may_get_nan(x: Any) -> bool:
    """Other types are counters, masks and packed weights."""
    return type(x) is torch.Tensor and x.dtype in _FLOATS and is_inexact(x)


def joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    if tensors[0].ndim == 0:
        return torch.stack(tensors)
    return torch.cat([x if x.ndim == 1 else x.flatten() for x in tensors])
