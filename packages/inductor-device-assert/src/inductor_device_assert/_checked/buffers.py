"""Copies of a model's buffers, to put back if a step fails. Eager code writes them regardless."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from .buffer_copies import Group, Slot, can_copy, joined, may_get_nan
from .constants import Constant
from .floats import is_inexact

_SMALL = 1 << 16
"""The most elements of a buffer that is always copied."""
_MAX_BYTES = 1 << 26
"""Larger ones are copied up to this size for each dtype, and beyond it once they have changed."""


class History:
    """What a module's earlier steps have shown about its buffers."""

    def __init__(self) -> None:
        self.ends: dict[object, torch.Tensor] = {}
        """By a group's key, its values as the last step ended."""
        self.constants: dict[object, Constant] = {}
        self.states: dict[object, object] = {}
        """By the key of a large buffer's slot, its first state, or None once it has changed."""


class Snapshot:
    @torch.no_grad()
    def __init__(self, modules: list[nn.Module], history: History, trains: bool) -> None:
        self._modules, self._history = modules, history
        self._slots = [Slot(module, name) for module in modules for name in module._buffers]
        self._lazy = [x for x in self._slots if x.shape is None and is_lazy(x.tensor)]
        self._constants: list[tuple[Slot, Constant]] = []
        self._has_ended = False
        self._states: dict[Slot, object] | None = None
        """As the last call ended, unless one is running."""
        self._attributes = [(m, vars(m).copy()) for m in modules]
        groups: dict[object, list[Slot]] = defaultdict(list)
        room: dict[torch.dtype, int] = defaultdict(lambda: _MAX_BYTES)
        for slot in self._slots:
            if slot.shape is None:
                continue
            x = slot.tensor
            if (size := x.nbytes if x.numel() > _SMALL else 0) <= room[x.dtype]:
                room[x.dtype] -= size
                groups[x.dtype, x.get_device(), x.ndim == 0].append(slot)
            elif trains and self._has_changed(slot):
                groups[slot].append(slot)
        self._groups = [Group(s, [x.tensor for x in s], history.ends) for s in groups.values()]

    def _has_changed(self, slot: Slot) -> bool:
        """For a large buffer. If it is of floats and has not, this step watches it."""
        history, key, x = self._history, slot.key(), slot.tensor
        if history.states.setdefault(key, slot.first) != slot.first:
            history.states[key] = None
            if constant := history.constants.pop(key, None):
                history.ends.setdefault((key,), constant.value.flatten())
            return True
        if may_get_nan(x):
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
                self._groups.append(Group([slot], [constant.value.to(slot.tensor)], {}))

    def call_started(self) -> None:
        """Until `call_ended`, a change to a buffer is the call's, and a failure undoes it."""
        self._keep_writes_since_the_call()
        self._states, self._has_ended = None, False
        self._attributes = [(m, vars(m).copy()) for m in self._modules]

    def call_ended(self) -> None:
        """A buffer may go with an attribute that nothing puts back, as a cache with its length."""
        if stateful := {id(m) for m, then in self._attributes if _has_moved_on(m, then)}:
            self._keep({slot for slot in self._slots if id(slot.module) in stateful})
        self._note_states()

    def _note_states(self) -> None:
        self._states, self._attributes = {slot: slot.state() for slot in self._slots}, []

    def _keep_writes_since_the_call(self) -> None:
        """Such as those of `load_state_dict`."""
        if changed := {slot for slot, then in (self._states or {}).items() if slot.state() != then}:
            self._keep(changed)
            self._note_states()

    def _keep(self, slots: set[Slot]) -> None:
        """Let what these hold now outlast a failure, unless it is not finite."""
        if any(slot in slots for slot, _ in self._constants):
            self._find_changed_constants()
        with torch.inference_mode():
            for group in self._groups:
                for slot, old in zip(group.slots, group.parts(group.copy), strict=True):
                    if slot in slots and (x := slot.now()) is not None:
                        old.copy_(old.where(_spoils(x, old), x) if may_get_nan(x) else x)
        for slot in slots:
            if (x := slot.now()) is None:
                slot.is_replaced = True
            else:
                slot.tensor = x

    @torch.no_grad()
    def end(self) -> None:
        """Read the buffers, for `new_nans`, `restore_if` and the next step."""
        self._find_changed_constants()
        for group in self._groups:
            group.end = joined(group.now())
        self._has_ended = True
        self._history.ends = {group.key: group.end for group in self._floats()}

    def new_nans(self) -> Iterator[torch.Tensor]:
        """Tensors that are finite unless a buffer has a NaN that it did not have."""
        for group in self._floats():
            yield group.end.nan_to_num(math.nan, 0, 0).masked_fill_(group.copy != group.copy, 0)
            for x, old in group.resized:
                is_new = x.isnan().any() & ~old.isnan().any().to(x.device)
                yield torch.where(is_new, math.nan, 0.0)

    @torch.inference_mode()
    def restore_if(self, flag: torch.Tensor) -> None:
        """Take the NaNs out with no wait, before code such as a moving average reads them."""
        self._keep_writes_since_the_call()
        for group in self._floats():
            if group.copy.device == flag.device and not all(map(Slot.seems_constant, group.slots)):
                torch.where(flag.bool(), group.start(), group.end, out=group.end)
                torch._foreach_copy_([x.data for x in group.now()], group.parts(group.end))

    @torch.no_grad()
    def keep_other_writes(self) -> None:
        """Precedes `restore`. The host may hear of a failure well after the step has ended."""
        self._find_changed_constants()
        self._keep_writes_since_the_call()
        for group in self._groups if self._has_ended else ():
            now = joined(group.now())
            group.copy = now.where((now != group.end) & (now == now), group.copy)
        self._has_ended = False

    @torch.no_grad()
    def restore(self) -> None:
        self._history.ends = {group.key: group.start() for group in self._floats()}
        for group in self._groups:
            for slot, old in zip(group.slots, group.parts(group.start()), strict=True):
                # A tensor that has been replaced is put back only in place of a NaN.
                if not slot.is_replaced or _has_nan(slot.held()):
                    slot.put_back(old)
        for slot in self._slots:
            if not slot.is_replaced and slot.name in slot.buffers:
                slot.buffers[slot.name] = slot.tensor
            elif _has_nan(x := slot.held()):
                slot.buffers[slot.name] = None if slot.tensor is None else slot.tensor.to(x)
        for slot in self._lazy:  # As a lazy batch norm makes them.
            if "running_" in slot.name and can_copy(made := slot.held()):
                made.data.fill_(slot.name == "running_var")
        if self._states is not None:
            self._note_states()

    def _floats(self) -> list[Group]:
        return [group for group in self._groups if may_get_nan(group.copy)]


def _has_moved_on(module: nn.Module, then: dict[str, object]) -> bool:
    """Whether an attribute has changed, other than floats such as spectral norm's weight."""
    now = vars(module)
    if len(now) == len(then) and all(map(operator.is_, now.values(), then.values())):
        return False
    return any(x is not then.get(name) and not is_inexact(x) for name, x in now.items())


def _spoils(x: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    return (~x.isfinite() & old.isfinite()).any()


def _has_nan(x: torch.Tensor) -> bool:
    return may_get_nan(x) and bool(x.isnan().any())
