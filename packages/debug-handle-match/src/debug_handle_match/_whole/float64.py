"""Run each op of an eager run a second time, in float64.

Each storage gets a shadow in the wider type, so views and writes in place need no rule. The
function itself sees only the usual values, so it takes the same branches and draws the same random
numbers, and needs no support for float64.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .._hooks.dispatch import Watcher, is_dense, op_name, unwatched, written
from .._hooks.programs import leaves, map_leaves
from .program import eager
from .state import memory

_WIDER = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
_WIDER[torch.complex64] = torch.complex128


class Float64(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self._shadows: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def __call__(self, function: Any) -> Iterator[Any]:
        with eager(function), self:
            yield function

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        with unwatched():
            return self._shadow(tensor.detach()).clone()

    def op(self, op: Any, args: Any, kwargs: Any) -> Any:
        tags = getattr(op, "tags", ())
        if getattr(op, "is_view", False) or torch.Tag.inplace_view in tags:
            return op(*args, **kwargs)
        wide: Any = None
        if torch.Tag.nondeterministic_seeded not in tags or _draws_nothing(op, args, kwargs):
            wide_args, wide_kwargs = map_leaves(self._shadow, (args, kwargs))
            with contextlib.suppress(Exception):  # Not every kernel takes float64.
                wide = [op(*wide_args, **wide_kwargs)]
        result = op(*args, **kwargs)
        if op_name(op) == "native_dropout" and args[1] < 1 and args[2]:
            wide = [(self._shadow(args[0]) * result[1] / (1 - args[1]), result[1])]
        changed = leaves(written(op, args, kwargs))
        if wide is None:
            pairs = [(value, value) for value in changed]
        else:
            pairs = [] if changed else list(zip(leaves(result), leaves(wide), strict=False))
        for value, exact in pairs:
            fits = is_dense(value) and is_dense(exact) and value.shape == exact.shape
            if fits and 0 not in value.stride() and (shadow := self._shadow(value)) is not value:
                shadow.copy_(exact)
        return result

    def _shadow(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value)
        if not is_dense(value) or value.is_conj() or value.is_neg():
            return value.clone() if torch.is_tensor(value) else value
        storage, dtype = value.untyped_storage(), value.dtype
        kind, size, shadow = self._shadows.get(storage, (None, 0, None))
        if (kind, size) != (dtype, storage.nbytes()):  # Read as another type, it loses its digits.
            shadow = memory(value, dtype).to(_WIDER.get(dtype, dtype), copy=True)
            self._shadows[storage] = dtype, storage.nbytes(), shadow
        return shadow.as_strided(value.shape, value.stride(), value.storage_offset())


def _draws_nothing(op: Any, args: Any, kwargs: Any) -> bool:
    """Attention is tagged as random even with no dropout, which is its only float argument."""
    rates = [x for x in args if isinstance(x, float)] + [kwargs.get("dropout_p", 0)]
    return "attention" in op_name(op) and not any(rates)
