"""Copies of a model's buffers, to put back if a step fails. Eager code writes them regardless."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch.nn.parameter import is_lazy

from .constants import Constant

Buffers = dict[str, Any]
"""A module's `_buffers`."""

_SMALL = 1 << 16
"""The most elements of a buffer that is always copied."""
_MAX_BYTES = 1 << 26
"""Larger ones are copied up to this size for each dtype, and beyond it once they have changed."""
_FLOATS = {torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble}


class History:
    """What a module's earlier steps have shown about its buffers."""

    def __init__(self) -> None:
        self.ends: dict[object, torch.Tensor] = {}
        """By a group's key, its values as the last step ended."""
        self.constants: dict[object, Constant] = {}
        self.states: dict[object, object] = {}
        """By the key of a large buffer's slot, its first state, or None once it has changed."""


@dataclass(slots=True, eq=False)
class _Slot:
    buffers: Buffers
    name: str
    tensor: torch.Tensor
    shape: torch.Size
    version: int
    is_replaced: bool = False
    """Whether other code has put another kind of tensor there, as `half()` does."""

    def key(self) -> object:
        return id(self.buffers), self.name

    def state(self) -> object:
        x = self.buffers.get(self.name)
        return id(x), x is self.tensor and x._version

    def seems_unchanged(self) -> bool:
        return self.state() == (id(self.tensor), self.version)

    def now(self) -> torch.Tensor | None:
        """What the module holds, unless that no longer fits the copy."""
        x: Any = self.buffers.get(self.name)
        old = self.tensor
        is_alike = x is old or (_is_plain(x) and (x.dtype, x.device) == (old.dtype, old.device))
        return x if is_alike and x.shape == self.shape and not self.is_replaced else None


class _Group:
    """Buffers of one dtype and device, copied into one flat tensor."""

    def __init__(self, slots: list[_Slot], values: list[torch.Tensor], history: History) -> None:
        self.slots, self.copy = slots, _joined(values)
        self.key = tuple(map(_Slot.key, slots))
        self._earlier = history.ends.get(self.key)
        self.end = self.copy
        """The values as `Snapshot.end` found them."""

    def start(self) -> torch.Tensor:
        """What a failure puts back. Code before the step's first call may have written a NaN."""
        if self._earlier is None or self._earlier.shape != self.copy.shape:
            return self.copy
        return self.copy.where(self.copy == self.copy, self._earlier.to(self.copy))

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
    def __init__(
        self, buffers: list[Buffers], unsaved: Container[object], history: History, trains: bool
    ) -> None:
        self._history, self._unsaved = history, unsaved
        self._has_ended = False
        self._slots: list[_Slot] = []
        self._lazy: list[tuple[Buffers, str]] = []
        self._constants: list[tuple[_Slot, Constant]] = []
        self._states: list[object] | None = None
        groups: dict[object, list[_Slot]] = {}
        room: dict[torch.dtype, int] = defaultdict(lambda: _MAX_BYTES)
        for own in filter(None, buffers):
            for name, x in own.items():
                if not _is_plain(x):
                    self._lazy += [(own, name)] if "running_" in name and is_lazy(x) else []
                    continue
                self._slots.append(slot := _Slot(own, name, x, x.shape, x._version))
                if (size := x.nbytes if x.numel() > _SMALL else 0) <= room[x.dtype]:
                    room[x.dtype] -= size
                    groups.setdefault((x.dtype, x.get_device(), x.ndim == 0), []).append(slot)
                elif trains and self._has_changed(slot):
                    groups[slot] = [slot]
        self._groups = [_Group(s, [x.tensor for x in s], history) for s in groups.values()]

    def _has_changed(self, slot: _Slot) -> bool:
        """For a large buffer. If it is of floats and has not, this step watches it."""
        history, key, x = self._history, slot.key(), slot.tensor
        if history.states.setdefault(key, slot.state()) != slot.state():
            history.states[key] = None
            history.constants.pop(key, None)
            return True
        if _may_get_nan(x):
            if (constant := history.constants.get(key)) is None or not constant.fits(x):
                constant = history.constants[key] = Constant(x)
            self._constants.append((slot, constant))
        return False

    def _find_changed_constants(self) -> None:
        """This waits for the device."""
        for slot, constant in list(self._constants):
            if (x := slot.now()) is None or not constant.equals(x):
                self._constants.remove((slot, constant))
                self._history.states[slot.key()] = None
                self._groups.append(_Group([slot], [constant.value.to(slot.tensor)], self._history))

    def call_started(self) -> None:
        """Until `call_ended`, a change to a buffer is the call's, and a failure undoes it."""
        self._follow_the_user()
        self._states, self._has_ended = None, False

    def call_ended(self) -> None:
        self._states = [slot.state() for slot in self._slots]

    def _follow_the_user(self) -> None:
        """What other code has written, as `load_state_dict` does, stays unless it is a NaN."""
        if self._states is None:
            return
        states = zip(self._slots, self._states, strict=True)
        if not (changed := {slot for slot, then in states if slot.state() != then}):
            return
        if any(slot in changed for slot, _ in self._constants):
            self._find_changed_constants()
        with torch.inference_mode():
            for group in self._groups:
                for slot, old in zip(group.slots, group.parts(group.copy), strict=True):
                    if slot in changed and (x := slot.now()) is not None:
                        old.copy_(old.where((x != x).any(), x))
        for slot in changed:
            if (x := slot.now()) is None:
                slot.is_replaced = True
            else:
                slot.tensor = x
        self.call_ended()

    @torch.no_grad()
    def end(self) -> None:
        """Read the buffers, for `new_nans`, `restore_if` and the next step."""
        self._find_changed_constants()
        for group in self._groups:
            group.end = _joined(group.now())
        self._has_ended = True
        self._history.ends = {group.key: group.end for group in self._floats()}

    def new_nans(self) -> Iterator[torch.Tensor]:
        """Tensors that are finite unless a buffer has a NaN that it did not have."""
        for group in self._floats():
            yield group.end.nan_to_num(math.nan, 0, 0).masked_fill_(group.copy != group.copy, 0)

    @torch.inference_mode()
    def restore_if(self, flag: torch.Tensor) -> None:
        """Take the NaNs out with no wait, before code such as a moving average reads them.

        Those that `state_dict` leaves out are mostly constants, and can be left to `restore`.
        """
        self._follow_the_user()
        for group in self._floats():
            is_idle = all(x.key() in self._unsaved and x.seems_unchanged() for x in group.slots)
            if group.copy.device == flag.device and not is_idle:
                torch.where(flag.bool(), group.start(), group.end, out=group.end)
                torch._foreach_copy_([x.data for x in group.now()], group.parts(group.end))

    @torch.no_grad()
    def keep_other_writes(self) -> None:
        """Precedes `restore`. The host may hear of a failure well after the step has ended."""
        self._find_changed_constants()
        self._follow_the_user()
        for group in self._groups if self._has_ended else ():
            now = _joined(group.now())
            group.copy = now.where((now != group.end) & (now == now), group.copy)
        self._has_ended = False

    @torch.no_grad()
    def restore(self) -> None:
        for slot in self._slots:
            if slot.name in slot.buffers and not slot.is_replaced:
                slot.buffers[slot.name] = slot.tensor
        self._history.ends = {group.key: group.start() for group in self._floats()}
        for group in self._groups:
            for slot, old in zip(group.slots, group.parts(group.start()), strict=True):
                if not slot.is_replaced:
                    _put_back(slot.tensor, old)
        for buffers, name in self._lazy:  # As a lazy batch norm makes them.
            if _is_plain(made := buffers.get(name)):
                made.data.fill_(name == "running_var")
        if self._states is not None:
            self.call_ended()

    def _floats(self) -> list[_Group]:
        return [group for group in self._groups if _may_get_nan(group.copy)]


def _put_back(x: torch.Tensor, old: torch.Tensor) -> None:
    if x.shape != old.shape:
        x.data = x.new_empty(old.shape)
    with torch.inference_mode():
        x.data.copy_(old)


def _is_plain(x: Any) -> TypeGuard[torch.Tensor]:
    if type(x) is not torch.Tensor or x.layout != torch.strided or x.is_nested or x.is_quantized:
        return False
    return x.numel() > 0 and not (x.is_inference() or x.is_meta or _overlaps(x))


def _overlaps(x: torch.Tensor) -> bool:
    """An expanded tensor can't be written to."""
    return not x.is_contiguous() and 0 in x.stride()


def _may_get_nan(x: torch.Tensor) -> bool:
    """Other types are counters, masks and packed weights."""
    return x.dtype in _FLOATS


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    if tensors[0].ndim == 0:
        return torch.stack(tensors)
    return torch.cat([x if x.ndim == 1 else x.flatten() for x in tensors])
