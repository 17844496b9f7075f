"""Replace each assert in a graph that is about to be lowered with its elementwise tests."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops
from torch.fx import GraphModule, Node

from ..._conditions import (
    HALF,
    Test,
    elementwise_tests,
    finite_operand,
    is_single,
    logic_nodes,
    overflow_threshold,
    packet,
)
from ..._site import Site
from ..ops import SHOWN
from .nodes import elementwise, is_kind
from .partition import INHERIT, PASSED
from .plan import Plan, condition_device, protector_of
from .redundancy import Redundancy
from .stamp import asserts
from .watch import Watches

aten = torch.ops.aten


def find_tests(gm: GraphModule) -> dict[Node, list[Test] | None]:
    """Each assert's tests, or None if it can't be split. One that can't fail is erased."""
    redundancy = Redundancy(gm.graph)
    found: dict[Node, list[Test] | None] = {}
    for node in asserts(gm):
        condition: Any = node.args[0]
        if not is_single(condition) or condition.meta["val"].is_complex():
            found[node] = None
            continue
        waits = _site(node).waits
        found[node] = [
            t for t in elementwise_tests(condition, node) if redundancy.is_needed(t, waits)
        ]
    for node in [node for node, tests in found.items() if tests == []]:
        del found[node]
        _erase(node)
    return found


def rewrite(gm: GraphModule, found: dict[Node, list[Test] | None], plan: Plan) -> None:
    for node, tests in found.items():
        if tests and plan.record_on(device := condition_device(node)):
            for test in tests:
                _insert(node, fused_assert, (device, *_operands(test), node.args[1]), node)
        else:
            _insert(node, unfused_assert, node.args, node)
    for node in found:
        _erase(node)
    for node in gm.graph.find_nodes(op="call_function", target=SHOWN):
        node.replace_all_uses_with(node.args[0])
        _erase(node)
    for op, target in [(PASSED, passed), (INHERIT, inherit)]:
        for node in gm.graph.find_nodes(op="call_function", target=op):
            node.replace_all_uses_with(_insert(node, target, node.args, node))
            _erase(node)


def check_results(watches: Watches) -> None:
    for value, before in watches.results:
        device, site = value.meta["val"].device, watches.result_site(value).encode()
        nothing = _insert(before, result_assert, (device, value, tuple(watches.kinds), site), value)
        nothing.meta = {**value.meta, "val": None}
        watches.carriers[value] = nothing, value


def _site(node: Node) -> Site:
    site = Site.decode(str(node.args[1]))
    assert site is not None
    return site


def _operands(test: Test) -> tuple[Node, list[Node]]:
    """Nodes for the test and for its values, which read their tensors where the program did."""
    tensor, reader = test.tensor, test.reader
    if test.comparison:
        compare, bound = test.comparison
        tensor = _insert(reader, compare, (tensor, bound), tensor, torch.bool)
    ok = _insert(reader, truth, (tensor, test.want), tensor, torch.bool)
    _compare_as_stored(tensor)
    return ok, [_insert(reader, copy, (value,), value) for value in test.values]


def _compare_as_stored(condition: Any) -> None:
    """Kernels hold half-precision values as float32, where 70000 is finite and 1e-9 is positive."""
    replaced = []
    for node in logic_nodes(condition):
        source: Any = node.args[0]
        if operand := finite_operand(node):
            node.replace_all_uses_with(_insert(node, is_finite, (operand,), node))
            replaced.append(node)
        elif packet(node) is aten.isnan and source.meta["val"].is_floating_point():
            node.replace_all_uses_with(_insert(node, is_nan, (source,), node))
            replaced.append(node)
        else:
            for operand in node.all_input_nodes:
                is_half = getattr(operand.meta.get("val"), "dtype", None) in HALF
                if is_half and operand.target is not as_stored:
                    node.replace_input_with(operand, _insert(node, as_stored, (operand,), operand))
    for node in replaced:
        _erase(node)


def _insert(
    before: Node, target: Callable[..., Any], args: Any, like: Node, dtype: Any = None
) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    value = like.meta.get("val")
    if dtype:
        with value.fake_mode:  # type: ignore[union-attr]
            value = torch.empty_like(value, dtype=dtype)  # type: ignore[arg-type]
    node.meta = {**before.meta, "val": value}
    return node


def _erase(node: Node) -> None:
    """Erase the node, and the ATen ops that only it needed."""
    unused = [node]
    while unused:
        node = unused.pop()
        operands = node.all_input_nodes
        node.graph.erase_node(node)
        for operand in operands:
            is_op = isinstance(operand.target, torch._ops.OpOverload) or operand.target in (
                is_finite,
                is_nan,
            )
            if is_op and not (operand.users or operand.is_impure()):
                unused.append(operand)


def _lowering(function: Any) -> Any:
    """Inductor calls such a node's target with IR in place of tensors."""
    function._inductor_lowering_function = True
    return function


@_lowering
def truth(x: Any, want: bool) -> Any:
    flag = lowering.to_dtype(as_stored(x) if x.get_dtype() in HALF else x, torch.bool)
    return copy(flag) if want else elementwise(flag, torch.bool, ops.logical_not)


@_lowering
def copy(x: Any) -> Any:
    """Inductor saves an unrealized value before its source changes, but not the source itself."""
    return elementwise(x, x.get_dtype(), lambda v: v)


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


@_lowering
def fused_assert(device: torch.device, ok: Any, values: list[Any], text: str) -> None:
    site = Site.decode(text)
    assert site is not None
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
def result_assert(device: torch.device, x: Any, kinds: tuple[str, ...], text: str) -> None:
    protector = protector_of(V.graph)
    if kinds == ("nan",):
        ok = truth(is_nan(x), False)
    else:
        ok = (
            is_finite(x)
            if "nan" in kinds
            else truth(lowering.isinf(as_stored(x) if x.get_dtype() in HALF else x), False)
        )
    if protector.plan.record_on(device):
        protector.add_check(Site.decode(text), device, ok, [])
    else:
        protector.add_unfused_check(
            Site.decode(text), truth(lowering.reduce_any(truth(ok, False)), False)
        )


@_lowering
def unfused_assert(condition: Any, site: str) -> None:
    protector_of(V.graph).add_unfused_check(Site.decode(site), condition)


@_lowering
def passed(device: torch.device) -> Any:
    load = protector_of(V.graph).passed(device)
    return ir.Pointwise.create(device=device, dtype=torch.bool, inner_fn=load, ranges=[])


@_lowering
def inherit(flag: Any) -> None:
    protector_of(V.graph).inherited = flag
