"""An eager run in which each op rounds in another way, as any other right kernel might."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from .._graph.ops import UNINITIALIZED
from .._hooks.dispatch import Watcher, is_dense, op_name, written
from .._hooks.programs import leaves, map_tensors
from .._judge.tolerance import MOVES, NEAR_ONE, shortened
from .program import eager

_FLOAT32 = torch.finfo(torch.float32).eps
#: Kernels for float32 and float64 are good to about this many steps of the format.
_STEPS = 16
# fmt: off
#: Ops whose results are elements of their inputs. A backward pass may look for them by equality.
_EXACT = MOVES | {
    "abs", "adaptive_max_pool3d", "aminmax", "clamp", "clamp_max", "clamp_min", "clone", "cummax",
    "cummin", "fmax", "fmin", "full", "full_like", "hardtanh", "index_put", "kthvalue",
    "lift_fresh", "max_pool3d_with_indices", "maximum", "median", "minimum", "mode", "nanmedian",
    "neg", "new_full", "relu", "scalar_tensor", "scatter", "scatter_reduce", "index_reduce",
    "segment_reduce", "_unsafe_view", "unsafe_split", "set", "resize",
}
# fmt: on


class Shaken(Watcher):
    """Trials come in pairs, 0 and 1 and so on, which move each value in opposite directions."""

    def __init__(self, trial: int) -> None:
        super().__init__()
        self._trial = trial

    @contextlib.contextmanager
    def __call__(self, function: Any) -> Iterator[Any]:
        with eager(function), self:
            yield function

    def op(self, op: Any, args: Any, kwargs: Any) -> Any:
        name, tags = op_name(op), getattr(op, "tags", ())
        if name in ("sort", "topk") and self._trial % 2 and not kwargs.get("stable"):
            return _with_ties_reversed(op, args, kwargs)
        changed = leaves(written(op, args, kwargs))
        if name in UNINITIALIZED:
            result = op(*args, **kwargs)
            return result.fill_(self._trial * 15 + 1) if is_dense(result) else result
        is_view = getattr(op, "is_view", True) or torch.Tag.inplace_view in tags
        draws = torch.Tag.nondeterministic_seeded in tags and "attention" not in name
        if is_view or draws or name in _EXACT:
            return op(*args, **kwargs)
        if torch.Tag.pointwise not in tags and not changed and "norm" not in name:
            # The error of a sum follows the size of its terms, however small the result is.
            args = map_tensors(lambda x: self._term(name, x), args)
        result = op(*args, **kwargs)
        for value in changed or leaves(result):
            if _is_float(value) and 0 not in value.stride():
                eps = torch.finfo(value.dtype).eps
                floor = min(eps, _FLOAT32) * (name.removesuffix("_backward") in NEAR_ONE)
                value.copy_(self._moved(value, eps if eps > _FLOAT32 else _STEPS * eps, floor))
        return result

    def _term(self, name: str, value: torch.Tensor) -> torch.Tensor:
        if not _is_float(value) or value.element_size() < 4:
            return value
        size = _STEPS * torch.finfo(value.dtype).eps + shortened(name, value)
        return torch.empty_like(value).copy_(self._moved(value, size))

    def _moved(self, value: torch.Tensor, size: float, floor: float = 0.0) -> torch.Tensor:
        """Each element, moved by up to `size` of itself and `floor`.

        The amount is a hash of the element, so that ties remain.
        """
        if value.is_complex():
            parts = self._moved(torch.view_as_real(value.resolve_conj()), size, floor)
            return torch.view_as_complex(parts.contiguous())
        wide = value if value.element_size() >= 4 else value.float()
        bits = wide.float().abs().view(torch.int32)
        amount = (bits ^ (bits >> 15)).mul_(0x2C1B3C6D + 0x10D1F3A6 * (self._trial // 2 % 4))
        amount = amount.to(wide.dtype).mul_((-1) ** self._trial / 2**31)
        # An integer, or a number with few digits, is most likely the exact result.
        is_short = (bits & 0xFFF) == 0 if wide is value else wide == wide.round()
        amount.masked_fill_(is_short, 0)
        moved = wide.addcmul(wide, amount, value=size).add_(amount, alpha=floor)
        return moved.where(moved.to(value.dtype).abs() < math.inf, wide)


def _is_float(value: Any) -> bool:
    kind = is_dense(value) and (value.is_floating_point() or value.is_complex())
    return kind and value.element_size() > 1


def _with_ties_reversed(op: Any, args: Any, kwargs: Any) -> Any:
    """An unstable sort may put equal elements in any order."""
    at = 2 if op_name(op) == "topk" else 1
    dim = args[at] if len(args) > at else kwargs.get("dim", -1)
    if args[0].dim() == 0 or written(op, args, kwargs):
        return op(*args, **kwargs)
    values, indices = op(args[0].flip(dim), *args[1:], **kwargs)
    return values, args[0].size(dim) - 1 - indices
