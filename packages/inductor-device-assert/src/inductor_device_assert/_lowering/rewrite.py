"""Replace each assert in a graph that is about to be lowered with its elementwise tests."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._ir.conditions import (
    HALF,
    Test,
    elementwise_tests,
    finite_operand,
    is_single,
    logic_nodes,
    packet,
)
from .._ir.encoding import decode
from .._ir.fx import call_before, calls
from .._ir.op import SHOWN, checks
from .partition import INHERIT, PASSED
from .primitives import (
    SITE,
    as_stored,
    copy,
    fused_assert,
    inherit,
    is_finite,
    is_nan,
    passed,
    realized,
    truth,
    unfused_assert,
)
from .redundancy import Redundancy, may_write
from .state import State, condition_device

aten = torch.ops.aten


def find_tests(gm: GraphModule) -> dict[Node, list[Test] | None]:
    """Each assert's tests, or None if it can't be split. A repeated one is erased."""
    redundancy = Redundancy(gm.graph)
    found: dict[Node, list[Test] | None] = {}
    for node, site in checks(gm.graph).items():
        condition: Any = node.args[0]
        if not is_single(condition) or condition.meta["val"].is_complex():
            found[node] = None
            continue
        tests = elementwise_tests(condition, node)
        found[node] = [test for test in tests if redundancy.is_needed(test, site.waits)]
    for node in [node for node, tests in found.items() if tests == []]:
        del found[node]
        _erase(node)
    return found


def rewrite(gm: GraphModule, found: dict[Node, list[Test] | None], state: State) -> None:
    for node, tests in found.items():
        site = decode(node.args[1])
        if tests and state.record_on(device := condition_device(node)):
            for test in tests:
                check = _insert(node, fused_assert, (device, *_operands(test, node)), node)
                check.meta[SITE] = site
        else:
            _insert(node, unfused_assert, node.args[:1], node).meta[SITE] = site
    for node in found:
        _erase(node)
    for node in calls(gm.graph, SHOWN):
        node.replace_all_uses_with(node.args[0])
        _erase(node)
    targets: dict[object, Callable[..., object]] = {PASSED: passed, INHERIT: inherit}
    for op, target in targets.items():
        for node in calls(gm.graph, op):
            node.replace_all_uses_with(_insert(node, target, node.args, node))
            _erase(node)


def _operands(test: Test, check: Node) -> tuple[Node, list[Node]]:
    """Nodes for the test and for its values, which read their tensors where the program did."""
    tensor, reader = test.tensor, test.reader
    if test.comparison:
        compare, bound = test.comparison
        tensor = _insert(reader, compare, (tensor, bound), tensor, torch.bool)
    ok = _insert(reader, truth, (tensor, test.want), tensor, torch.bool)
    _compare_as_stored(tensor)
    nodes = [ok, *(_insert(reader, copy, (value,), value) for value in test.values)]
    if _writes_between(reader, check):
        nodes = [_insert(reader, realized, (node,), node) for node in nodes]
    return nodes[0], nodes[1:]


def _compare_as_stored(condition: Any) -> None:
    """Kernels hold half-precision values as float32, where 70000 is finite and 1e-9 is positive."""
    replaced = []
    for node in logic_nodes(condition):
        source: Any = node.args[0]
        if (operand := finite_operand(node)) and _is_finite_now(node):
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


def _is_finite_now(node: Node) -> bool:
    """Whether `(x == x) & (abs(x) != inf)` read the `x` that is there when they are combined."""
    is_number, is_bounded = node.all_input_nodes
    return not _writes_between(min(is_number, is_bounded.all_input_nodes[0]), node)


def _writes_between(node: Node, later: Node) -> bool:
    while node is not later and not may_write(node):
        node = node.next
    return node is not later


def _insert(
    before: Node, target: Callable[..., Any], args: Any, like: Node, dtype: Any = None
) -> Node:
    node = call_before(before, target, *args)
    value: Any = like.meta.get("val")
    if dtype:
        with value.fake_mode:
            value = torch.empty_like(value, dtype=dtype)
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
            op = operand.target
            is_op = isinstance(op, torch._ops.OpOverload) or op in (is_finite, is_nan)
            if is_op and not (operand.users or operand.is_impure()):
                unused.append(operand)
