"""Copies of a model's buffers, to put back if a step fails. Eager code writes them regardless."""

from __future__ import annotations

from typing import Any, TypeGuard

import torch
from torch.nn.parameter import is_lazy

Slot = tuple[dict[str, Any], str]
"""A module's `_buffers`, and a name in it."""

_MAX_ELEMENTS = 1 << 16
"""Larger buffers are masks, tables and caches, which are not copied."""


class Snapshot:
    def __init__(self, slots: list[Slot]) -> None:
        self._bound = [(*slot, x) for slot in slots if _is_small(x := slot[0].get(slot[1]))]
        self._lazy = [(b, name) for b, name in slots if "running_" in name and is_lazy(b[name])]
        groups: dict[object, list[torch.Tensor]] = {}
        for *_, x in self._bound:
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
                if _is_small(made := buffers.get(name)):
                    made.data.fill_(name == "running_var")
            for group, joined in self._copies:
                for x, old in zip(group, joined.split([x.numel() for x in group]), strict=True):
                    if id(x) not in loaded:
                        x.data.copy_(old.view(x.shape))

    def floats(self) -> list[torch.Tensor]:
        """As they are now."""
        now = (buffers.get(name) for buffers, name, _ in self._bound)
        return [x for x in now if _is_small(x) and x.is_floating_point() and x.itemsize > 1]


def _is_small(x: Any) -> TypeGuard[torch.Tensor]:
    if type(x) is not torch.Tensor or x.layout != torch.strided or x.is_nested or x.is_quantized:
        return False
    return (
        0 < x.numel() <= _MAX_ELEMENTS and not (x.is_inference() or x.is_meta) and x.is_contiguous()
    )


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    if tensors[0].ndim == 0:
        return torch.stack(tensors)
    return torch.cat([x if x.ndim == 1 else x.flatten() for x in tensors])
