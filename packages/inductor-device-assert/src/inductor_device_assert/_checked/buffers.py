"""Copies of a model's buffers, to put back if a step fails. Eager code writes them regardless."""

from __future__ import annotations

from typing import Any, TypeGuard

import torch
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

_SMALL = 1 << 16
"""The most elements of a buffer that is copied before any call, even one that does not train."""
_MAX_BYTES = 1 << 26
"""In training, a buffer of floats is copied up to this size, and beyond it once it is written.

A write through `.data`, as in a codebook's moving average, can't be seen. But a copy of a huge
constant table might not fit.
"""
_versions = WeakIdKeyDictionary()
"""Of the other buffers, as they were first seen. Integers are masks and packed weights."""


class Snapshot:
    def __init__(self, buffers: list[dict[str, Any]], trains: bool) -> None:
        slots = [(own, name, x) for own in filter(None, buffers) for name, x in own.items()]
        self._bound = [slot for slot in slots if _is_plain(slot[2])]
        self._lazy = [(own, name) for own, name, x in slots if "running_" in name and is_lazy(x)]
        groups: dict[object, list[torch.Tensor]] = {}
        for *_, x in self._bound:
            if x.numel() <= _SMALL or (trains and _may_be_written(x)):
                groups.setdefault((x.dtype, x.get_device(), x.ndim == 0), []).append(x)
        with torch.no_grad():
            self._copies = [(group, _joined(group)) for group in groups.values()]
        self._versions: list[int] | None = None

    def _current_versions(self) -> list[int]:
        return [x._version for *_, x in self._bound]

    def call_started(self) -> None:
        self._versions = None

    def call_ended(self) -> None:
        self._versions = self._current_versions()

    @property
    def is_outdated(self) -> bool:
        """Whether something else than a call has written to them, as `load_state_dict` does."""
        return self._versions is not None and self._versions != self._current_versions()

    def restore(self) -> None:
        versions = zip(self._bound, self._versions or self._current_versions(), strict=True)
        loaded = {id(x) for (*_, x), then in versions if x._version != then and (x == x).all()}
        for buffers, name, x in self._bound:
            buffers[name] = x
        with torch.inference_mode():
            for buffers, name in self._lazy:  # As a lazy batch norm makes them.
                if _is_plain(made := buffers.get(name)):
                    made.data.fill_(name == "running_var")
            for group, joined in self._copies:
                for x, old in zip(group, joined.split([x.numel() for x in group]), strict=True):
                    if id(x) not in loaded:
                        x.data.copy_(old.view(x.shape))

    def floats(self) -> list[torch.Tensor]:
        """As they are now."""
        copied = {id(x) for group, _ in self._copies for x in group}
        now = (buffers.get(name) for buffers, name, x in self._bound if id(x) in copied)
        return [x for x in now if _is_plain(x) and x.is_floating_point() and x.itemsize > 1]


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
