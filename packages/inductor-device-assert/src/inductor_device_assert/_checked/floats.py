"""Look for NaNs and infinities in real tensors, of any dtype."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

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


def dense(x: torch.Tensor) -> torch.Tensor:
    """For when the order of the elements does not matter. A transposed tensor needs no copy."""
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).contiguous()


def is_finite(x: torch.Tensor) -> bool:
    return bool(widened(x).isfinite().all())


def first_true(mask: torch.Tensor) -> int:
    """Its position, as if the mask were flat."""
    return int(mask.flatten().to(torch.uint8).argmax())


def tensors_in(tree: object) -> Iterator[torch.Tensor]:
    return (x for x in tree_leaves(tree) if isinstance(x, torch.Tensor))


def leaves(tree: object) -> list[Any]:
    """As pytree's, and inside dataclasses too."""
    found = []
    for leaf in tree_leaves(tree):
        is_record = dataclasses.is_dataclass(leaf) and not isinstance(leaf, type)
        fields = dataclasses.fields(leaf) if is_record else ()
        found += leaves([getattr(leaf, f.name, None) for f in fields]) if fields else [leaf]
    return found
