"""What `rewrite` puts in the graph. Inductor calls each of these with IR in place of tensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops

from ..._capture.conditions import HALF, overflow_threshold
from .nodes import elementwise, is_kind
from .plan import protector_of

SITE = "assert_site"
"""In `node.meta`. Inductor copies a node's arguments into comments, which AOTInductor ships."""


def _lowering(function: Any) -> Any:
    function._inductor_lowering_function = True
    return function


@_lowering
def truth(x: Any, want: bool) -> Any:
    flag = lowering.to_dtype(_rounded(x), torch.bool)
    return copy(flag) if want else elementwise(flag, torch.bool, ops.logical_not)


@_lowering
def copy(x: Any) -> Any:
    """Inductor saves an unrealized value before its source changes, but not the source itself."""
    return elementwise(x, x.get_dtype(), lambda v: v)


@_lowering
def realized(x: Any) -> Any:
    """Left to itself, Inductor (2.11 to 2.16) does this after a custom op overwrites the source."""
    x.realize()
    return x


@_lowering
def is_nan(x: Any) -> Any:
    return elementwise(x, torch.bool, lambda v: is_kind(v, "nan"))


@_lowering
def is_finite(x: Any) -> Any:
    dtype = x.get_dtype()
    limit = overflow_threshold(dtype), torch.float64 if dtype == torch.float64 else torch.float32
    if dtype in HALF:
        x = elementwise(x, torch.float32, lambda v: ops.to_dtype(v, torch.float32))
    return elementwise(x, torch.bool, lambda v: ops.lt(ops.abs(v), ops.constant(*limit)))


@_lowering
def as_stored(x: Any) -> Any:
    """Inside a check, `emit` makes this cast round to the dtype that it claims to start from."""
    dtype = x.get_dtype()
    return elementwise(
        x, dtype, lambda v: ops.to_dtype(v, torch.float32, src_dtype=dtype, use_compute_types=False)
    )


def _rounded(x: Any) -> Any:
    return as_stored(x) if x.get_dtype() in HALF else x


@_lowering
def fused_assert(device: torch.device, ok: Any, values: list[Any]) -> None:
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


@_lowering
def result_assert(device: torch.device, x: Any, kinds: tuple[str, ...]) -> None:
    protector, site = protector_of(V.graph), V.graph.current_node.meta[SITE]
    if len(kinds) == 2:
        ok = is_finite(x)
    else:
        ok = truth(is_nan(x) if "nan" in kinds else lowering.isinf(_rounded(x)), False)
    if protector.plan.record_on(device):
        protector.add_check(site, device, ok, [])
    else:
        protector.add_unfused_check(site, truth(lowering.reduce_any(truth(ok, False)), False))


@_lowering
def unfused_assert(condition: Any) -> None:
    protector_of(V.graph).add_unfused_check(V.graph.current_node.meta[SITE], condition)


@_lowering
def passed(device: torch.device) -> Any:
    load = protector_of(V.graph).passed(device)
    return ir.Pointwise.create(device=device, dtype=torch.bool, inner_fn=load, ranges=[])


@_lowering
def inherit(flag: Any) -> None:
    protector_of(V.graph).inherited = flag
