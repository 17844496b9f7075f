"""Look for NaNs and infinities in real tensors, of any dtype."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.utils._pytree import tree_leaves


def is_inexact(x: object) -> bool:
    """Whether it is a plain tensor that can hold a NaN."""
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_meta or x.is_nested:
        return False
    return (x.is_floating_point() or x.is_complex()) and "float4" not in str(x.dtype)


def widened(x: torch.Tensor) -> torch.Tensor:
    """Few ops take a float8."""
    return x.detach().float() if x.itemsize == 1 else x.detach()


def is_finite(x: torch.Tensor) -> bool:
    return bool(widened(x).isfinite().all())


def tensors_in(tree: object) -> Iterator[torch.Tensor]:
    return (x for x in tree_leaves(tree) if isinstance(x, torch.Tensor))
