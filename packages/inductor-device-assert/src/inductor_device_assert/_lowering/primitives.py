"""What `rewrite` puts in the graph. Inductor calls each of these with IR in place of tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops

from .._ir.conditions import HALF, overflow_threshold
from .buffers import elementwise
from .protect import protector_of

Lowering = TypeVar("Lowering", bound=Callable[..., object])

SITE = "assert_site"
"""In `node.meta`. Inductor copies a node's arguments into comments, which AOTInductor ships."""


def primitive(function: Lowering) -> Lowering:
    """Let the function be a node's target, as its own lowering."""
    lowering.register_lowering(function, type_promotion_kind=None)(function)
    return function


@primitive
def truth(x: ir.TensorBox, want: bool) -> ir.TensorBox:
    flag = lowering.to_dtype(rounded(x), torch.bool)
    return copy(flag) if want else elementwise(flag, torch.bool, ops.logical_not)


@primitive
def copy(x: ir.TensorBox) -> ir.TensorBox:
    """Inductor saves an unrealized value before its source changes, but not the source itself."""
    return elementwise(x, x.get_dtype(), lambda v: v)


@primitive
def realized(x: ir.TensorBox) -> ir.TensorBox:
    """Left to itself, Inductor (2.11 to 2.16) does this after a custom op overwrites the source."""
    x.realize()
    return x


@primitive
def is_nan(x: ir.TensorBox) -> ir.TensorBox:
    """torch 2.11 to 2.16 compile `isnan` to a loop over the lanes of a vector."""
    return elementwise(x, torch.bool, lambda v: ops.ne(v, v))


@primitive
def is_finite(x: ir.TensorBox) -> ir.TensorBox:
    dtype = x.get_dtype()
    limit = overflow_threshold(dtype), torch.float64 if dtype == torch.float64 else torch.float32
    if dtype in HALF:
        x = elementwise(x, torch.float32, lambda v: ops.to_dtype(v, torch.float32))
    return elementwise(x, torch.bool, lambda v: ops.lt(ops.abs(v), ops.constant(*limit)))


@primitive
def as_stored(x: ir.TensorBox) -> ir.TensorBox:
    """Inside a check, `emit` makes this cast round to the dtype that it claims to start from."""
    dtype = x.get_dtype()
    return elementwise(
        x, dtype, lambda v: ops.to_dtype(v, torch.float32, src_dtype=dtype, use_compute_types=False)
    )


def rounded(x: ir.TensorBox) -> ir.TensorBox:
    return as_stored(x) if x.get_dtype() in HALF else x


@primitive
def fused_assert(device: torch.device, ok: ir.TensorBox, values: list[ir.TensorBox]) -> None:
    site = V.graph.current_node.meta[SITE]
    size = list(ok.get_size())
    shape = tuple(int(n) if n.is_number else None for n in map(sympy.sympify, size))
    loaders = [lowering.expand(value, size).make_loader() for value in values]
    loaders += [
        lambda index, n=n: ops.index_expr(n, torch.int64)
        for n, known in zip(size, shape, strict=True)
        if known is None
    ]
    is_elementwise = bool(size or values)
    protector_of(V.graph).add_check(
        replace(site, shape=shape if is_elementwise else None), device, ok, loaders
    )


@primitive
def unfused_assert(condition: ir.TensorBox) -> None:
    protector_of(V.graph).add_unfused_check(V.graph.current_node.meta[SITE], condition)


@primitive
def passed(device: torch.device) -> ir.TensorBox:
    load = protector_of(V.graph).passed(device)
    return ir.Pointwise.create(device=device, dtype=torch.bool, inner_fn=load, ranges=[])


@primitive
def inherit(flag: ir.TensorBox) -> None:
    protector_of(V.graph).inherited = flag
