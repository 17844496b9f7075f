"""Replace each assert in a graph that is about to be lowered with its elementwise tests."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V, ops
from torch.fx import GraphModule, Node

from .._conditions import (
    HALF,
    elementwise_tests,
    finite_operand,
    is_single,
    logic_nodes,
    overflow_threshold,
)
from .._site import Site
from .nodes import elementwise
from .partition import INHERIT, PASSED
from .plan import Plan, condition_device, protector_of
from .stamp import asserts


def rewrite(gm: GraphModule, plan: Plan) -> None:
    for node in asserts(gm):
        condition: Any = node.args[0]
        fusable = is_single(condition) and not condition.meta["val"].is_complex()
        if fusable and plan.record_on(condition_device(node)):
            tests = [
                _insert(test.reader, truth, (test.tensor, test.want), test.tensor)
                for test in elementwise_tests(condition, node)
            ]
            for test in tests:
                _compare_as_stored(test.args[0])
            _insert(node, fused_assert, (condition_device(node), tests, node.args[1]), node)
        else:
            _insert(node, unfused_assert, node.args, node)
        _erase(node)
    for op, target in [(PASSED, passed), (INHERIT, inherit)]:
        for node in gm.graph.find_nodes(op="call_function", target=op):
            node.replace_all_uses_with(_insert(node, target, node.args, node))
            _erase(node)


def _compare_as_stored(condition: Any) -> None:
    """Kernels hold half-precision values as float32, where 70000 is finite and 1e-9 is positive."""
    for node in logic_nodes(condition):
        if operand := finite_operand(node):
            node.replace_all_uses_with(_insert(node, is_finite, (operand,), node))
            _erase(node)
            continue
        for operand in node.all_input_nodes:
            is_half = getattr(operand.meta.get("val"), "dtype", None) in HALF
            if is_half and operand.target is not as_stored:
                node.replace_input_with(operand, _insert(node, as_stored, (operand,), operand))


def _insert(before: Node, target: Callable[..., Any], args: Any, like: Node) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    node.meta = {**before.meta, "val": like.meta.get("val")}
    if target is truth:
        with (value := like.meta["val"]).fake_mode:
            node.meta["val"] = torch.empty_like(value, dtype=torch.bool)
    return node


def _erase(node: Node) -> None:
    """Erase the node, and the ATen ops that only it needed."""
    operands = node.all_input_nodes
    node.graph.erase_node(node)
    for operand in operands:
        is_aten = isinstance(operand.target, torch._ops.OpOverload)
        if is_aten and not (operand.users or operand._erased or operand.is_impure()):
            _erase(operand)


def _lowering(function: Any) -> Any:
    """Inductor calls such a node's target with IR in place of tensors."""
    function._inductor_lowering_function = True
    return function


@_lowering
def truth(x: Any, want: bool) -> Any:
    flag = lowering.to_dtype(as_stored(x) if x.get_dtype() in HALF else x, torch.bool)
    # Even as a copy this is needed: Inductor saves an unrealized value before its source changes.
    return elementwise(flag, torch.bool, (lambda v: v) if want else ops.logical_not)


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
def fused_assert(device: torch.device, tests: list[Any], site: str) -> None:
    protector_of(V.graph).add_checks(Site.decode(site), device, tests)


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
