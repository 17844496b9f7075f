"""Copies of a model's buffers, to put back if a step fails. Eager code writes them regardless."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

Buffers = tuple[dict[str, Any], set[str]]
"""A module's `_buffers`, and the names of those that are not persistent."""

_SMALL = 1 << 16
"""The most elements of a buffer that is copied before any call, even one that does not train."""
_MAX_BYTES = 1 << 26
"""In training, a buffer of floats is copied up to this size, and beyond it once it is written.

A write through `.data`, as in a codebook's moving average, can't be seen. But a copy of a huge
constant table might not fit.
"""
_versions = WeakIdKeyDictionary()
"""Of the other buffers, as they were first seen. Integers are masks and packed weights."""


@dataclass(slots=True, eq=False)
class _Slot:
    buffers: dict[str, Any]
    """A module's `_buffers`."""
    name: str
    tensor: torch.Tensor
    shape: torch.Size

    def state(self) -> object:
        x = self.buffers.get(self.name)
        return id(x), x is self.tensor and x._version

    def now(self) -> torch.Tensor | None:
        """What the module holds, unless that no longer fits the copy."""
        x: Any = self.buffers.get(self.name)
        old = self.tensor
        is_alike = x is old or (_is_plain(x) and (x.dtype, x.device) == (old.dtype, old.device))
        return x if is_alike and x.shape == self.shape else None


class _Group:
    """Buffers of one dtype and device, copied into one flat tensor."""

    def __init__(self, slots: list[_Slot], is_saved: bool) -> None:
        self.slots, self.copy = slots, _joined([slot.tensor for slot in slots])
        self._states = None if is_saved else [slot.state() for slot in slots]

    def may_have_changed(self) -> bool:
        """Those that `state_dict` leaves out are mostly constants, and are taken at their word."""
        return self._states is None or self._states != [slot.state() for slot in self.slots]

    def parts(self, flat: torch.Tensor) -> list[torch.Tensor]:
        pairs = zip(
            flat.split([slot.shape.numel() for slot in self.slots]), self.slots, strict=True
        )
        return [x if len(slot.shape) == 1 else x.view(slot.shape) for x, slot in pairs]

    def now(self) -> list[torch.Tensor]:
        """The copy stands in for a buffer that no longer fits it."""
        found = [slot.now() for slot in self.slots]
        if any(x is None for x in found):
            pairs = zip(found, self.parts(self.copy), strict=True)
            return [old if x is None else x for x, old in pairs]
        return found  # type: ignore[return-value]


class Snapshot:
    @torch.no_grad()
    def __init__(self, buffers: list[Buffers], trains: bool) -> None:
        self._slots: list[_Slot] = []
        self._lazy: list[tuple[dict[str, Any], str]] = []
        groups: dict[tuple[Any, ...], list[_Slot]] = {}
        for own, unsaved in buffers:
            for name, x in own.items() if own else ():
                if _is_plain(x):
                    self._slots.append(slot := _Slot(own, name, x, x.shape))
                    if x.numel() <= _SMALL or (trains and _may_be_written(x)):
                        key = name not in unsaved, x.dtype, x.get_device(), x.ndim == 0
                        groups.setdefault(key, []).append(slot)
                elif "running_" in name and is_lazy(x):
                    self._lazy.append((own, name))
        self._groups = [_Group(slots, is_saved) for (is_saved, *_), slots in groups.items()]
        self._states: list[object] | None = None

    def call_started(self) -> None:
        """Until `call_ended`, a change to a buffer is the call's, and a failure undoes it."""
        self._follow_the_user()
        self._states = None

    def call_ended(self) -> None:
        self._states = [slot.state() for slot in self._slots]

    def _follow_the_user(self) -> None:
        """What other code has written, as `load_state_dict` does, stays unless it is a NaN."""
        if self._states is None:
            return
        states = zip(self._slots, self._states, strict=True)
        if not (changed := {slot for slot, then in states if slot.state() != then}):
            return
        with torch.inference_mode():
            for group in self._groups:
                for slot, old in zip(group.slots, group.parts(group.copy), strict=True):
                    if slot in changed and (x := slot.now()) is not None:
                        old.copy_(old.where((x != x).any(), x))
        for slot in changed:
            if (x := slot.now()) is None:
                slot.buffers = {}  # As after `half()`. There is nothing to put back.
            else:
                slot.tensor = x
        self.call_ended()

    def restore(self) -> None:
        self._follow_the_user()
        for slot in self._slots:
            if slot.name in slot.buffers:
                slot.buffers[slot.name] = slot.tensor
        for group in self._groups:
            for slot, old in zip(group.slots, group.parts(group.copy), strict=True):
                if slot.buffers and slot.tensor.shape != slot.shape:
                    slot.tensor.data = slot.tensor.new_empty(slot.shape)
                with torch.inference_mode():
                    slot.tensor.data.copy_(old) if slot.buffers else None
        for buffers, name in self._lazy:  # As a lazy batch norm makes them.
            if _is_plain(made := buffers.get(name)):
                made.data.fill_(name == "running_var")
        if self._states is not None:
            self.call_ended()

    @torch.inference_mode()
    def restore_if(self, flag: torch.Tensor) -> None:
        """Take the NaNs out with no wait, before code such as a moving average reads them."""
        self._follow_the_user()
        for group in self._floats():
            if group.copy.device == flag.device:
                now = group.now()
                chosen = group.copy.where(flag.bool(), _joined(now))
                torch._foreach_copy_([x.data for x in now], group.parts(chosen))

    @torch.no_grad()
    def new_nans(self) -> Iterator[torch.Tensor]:
        """Tensors that are finite unless a buffer has a NaN that it did not have."""
        for group in self._floats():
            now = _joined(group.now()).nan_to_num_(math.nan, 0, 0)
            yield now.masked_fill_(group.copy != group.copy, 0)

    def _floats(self) -> list[_Group]:
        floats = (g for g in self._groups if g.copy.is_floating_point() and g.copy.itemsize > 1)
        return [group for group in floats if group.may_have_changed()]


def _is_plain(x: Any) -> TypeGuard[torch.Tensor]:
    if type(x) is not torch.Tensor or x.layout != torch.strided or x.is_nested or x.is_quantized:
        return False
    return x.numel() > 0 and not (x.is_inference() or x.is_meta or _overlaps(x))


def _overlaps(x: torch.Tensor) -> bool:
    """An expanded tensor can't be written to."""
    return not x.is_contiguous() and 0 in x.stride()


def _may_be_written(x: torch.Tensor) -> bool:
    if x.is_floating_point() and x.itemsize > 1 and x.nbytes <= _MAX_BYTES:
        return True
    return _versions.setdefault(x, x._version) != x._version


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    if tensors[0].ndim == 0:
        return torch.stack(tensors)
    return torch.cat([x if x.ndim == 1 else x.flatten() for x in tensors])
