"""Inductor's lowering: give a graph with asserts a `Protector`, and show it every node."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._inductor import ir
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node
from torch.utils._ordered_set import OrderedSet

from ..graphs import bodies, calls, graphs
from ..hazards import is_loop
from ..patches import Function, Patches
from .lowerings import fused_assert, result_assert, unfused_assert
from .nodes import ORDERING
from .partition import INHERIT
from .plan import Plan, condition_device, plan_of, protector_of, triton_device
from .protect import Protector, runs_subgraph
from .rewrite import check_results, find_tests, rewrite
from .stamp import asserts
from .watch import Watches
from .watcher import Watcher


def apply(patches: Patches) -> None:
    patches.wrap(GraphLowering, "__init__", _init)
    patches.wrap(GraphLowering, "run_node", _run_node)
    patches.wrap(GraphLowering, "call_function", _call_function)


def _init(original: Function, graph: Any, gm: GraphModule, *args: Any, **kwargs: Any) -> None:
    plan, watches = plan_of(getattr(graph, "parent", None)), None
    found = find_tests(gm)
    if plan is None:
        watches = Watches.of(gm)
        plan = _make_plan(graph, gm, watches)
    if plan and watches:
        plan.watches = watches.sites
        check_results(watches)
    if plan:
        rewrite(gm, found, plan)
    original(graph, gm, *args, **kwargs)
    if plan:
        graph.assert_protector = Protector(graph, plan)
        graph.assert_watcher = Watcher(watches, graph.assert_protector)


def _make_plan(graph: Any, gm: GraphModule, watches: Watches | None) -> Plan | None:
    devices = [condition_device(node) for module in graphs(gm) for node in asserts(module.graph)]
    devices += [result.value.meta["val"].device for result in watches.results] if watches else []
    if not devices and not calls(gm.graph, INHERIT):
        return None
    # A record is ordered by one stream. With more in the graph, the host tests each condition.
    multi_stream = any("stream" in (node.meta.get("custom") or ()) for node in gm.graph.nodes)
    return Plan(graph, None if multi_stream else triton_device(devices))


def _call_function(original: Function, graph: Any, *args: Any, **kwargs: Any) -> Any:
    """This is before Inductor decides whether to keep the result in memory."""
    result = original(graph, *args, **kwargs)
    return graph.assert_watcher.result(graph.current_node, result) if plan_of(graph) else result


def _run_node(original: Function, graph: Any, node: Node) -> Any:
    protector = protector_of(graph)
    if protector is None:
        return original(graph, node)
    with _lowering_of(graph, node):
        changed = protector.harmless_operands(node) | graph.assert_watcher.operands(node, graph.env)
    operands = {operand: graph.env[operand] for operand in changed}
    start, code = len(graph.operations), protector.plan.next_code
    graph.env.update(changed)
    result = original(graph, node)
    graph.env.update(operands)
    if node.target in (fused_assert, unfused_assert, result_assert):
        return result
    operations = [op for op in graph.operations[start:] if not isinstance(op, ORDERING)]
    with _lowering_of(graph, node):
        result = graph.assert_watcher.result(node, result)  # An input, or a constant.
        protector.protect(node, operations, code)
        for operation in operations:
            if runs_subgraph(node, operation) and _runs_asserts(node):
                protector.add_subgraph(operation)
        if node.op == "output":
            # A loop that goes on with bad values might never end.
            protector.finish(stop=graph is not protector.plan.root and _in_loop(graph))
    return result


def _runs_asserts(node: Node) -> bool:
    return any(calls(body.graph, fused_assert, unfused_assert) for body in bodies(node))


def _in_loop(graph: Any) -> bool:
    return is_loop(graph.parent.current_node)


@contextmanager
def _lowering_of(graph: Any, node: Node) -> Iterator[None]:
    with (
        ir.IRNode.current_origins(OrderedSet([node])),
        graph.set_current_node(node),
        V.set_current_node(node),
    ):
        yield
