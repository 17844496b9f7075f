"""How far one tensor is from another."""

import math
from typing import Any

import torch

_MASK = 9984.0
"""Masks are filled with -10,000 or less, and this is that in bfloat16."""


def numbers(value: Any, like: torch.Tensor | None = None) -> torch.Tensor:
    """`value` as real numbers that can be subtracted without wrapping round or overflowing."""
    tensor = torch.as_tensor(value, device=None if like is None else like.device).detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    wide = not tensor.is_floating_point() or tensor.dtype == torch.float64
    return tensor.to(torch.float64 if wide and tensor.element_size() > 2 else torch.float32)


def difference(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    """|got - want|. A NaN or an infinity is 0 from its like, and infinitely far from all else."""
    gap = (got - want).abs_()
    if not gap.sum().isfinite():
        alike = (got == want) | (got.isnan() & want.isnan())
        gap = gap.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(alike, 0)
    return gap


def finite(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.nan_to_num(nan=0, posinf=0, neginf=0)


def norm(tensor: torch.Tensor) -> float:
    length = torch.linalg.vector_norm(tensor).item()
    # The squares of float32 values can overflow or vanish.
    return length if 1e-15 < length < math.inf else torch.linalg.vector_norm(tensor.double()).item()


def signal(tensor: torch.Tensor) -> float:
    """The L2 norm, without infinities and the huge negative constant that masks logits."""
    size = norm(tensor)
    if size < _MASK:
        return size
    tensor = finite(tensor)
    lowest = tensor == (least := tensor.min())
    is_mask = least <= -_MASK * (1 if lowest.sum() > 1 else 1e5)
    return norm(tensor.masked_fill(lowest, 0) if is_mask else tensor) or norm(tensor)


def relative(gap: torch.Tensor, want: torch.Tensor) -> float:
    """The L2 norm of `gap` over `want`'s signal; the former if there is none."""
    return norm(gap) / (signal(want) or 1.0)


def distance(got: Any, want: Any) -> float:
    """The relative L2 error. It is infinite if shapes, NaNs or infinities don't agree."""
    want = numbers(want)
    got = numbers(got, like=want)
    if got.dtype == want.dtype and got.equal(want):
        return 0.0
    return relative(difference(got, want), want) if got.shape == want.shape else math.inf


def decibels(error: float) -> float:
    """A relative error as a ratio of signal to noise."""
    return -20 * math.log10(error) if error else math.inf


def worst(got: torch.Tensor, want: torch.Tensor, over: torch.Tensor, verb: str = "is") -> str:
    """A sentence on the elements that are `over` tolerance."""
    flat = difference(got, want).add_(1e-30).where(over, 0).argmax()
    index = tuple(int(i) for i in torch.unravel_index(flat, over.shape)) if over.dim() else ()
    return (
        f"{int(over.sum())} of {over.numel()} elements are over tolerance; the worst, at"
        f" {list(index)}, {verb} {got[index]:.7g} instead of {want[index]:.7g}"
    )
