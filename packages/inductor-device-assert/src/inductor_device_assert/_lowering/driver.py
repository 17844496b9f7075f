"""Hooks on `GraphLowering`: give a graph its `State`, if it needs one, and follow its nodes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._inductor import config, ir
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import GraphModule, Node
from torch.utils._ordered_set import OrderedSet

from .._install.patches import Function
from .._ir.fx import bodies, calls, graphs
from .._ir.hazards import is_loop
from .._ir.op import checks
from . import client
from .buffers import ORDERING
from .exposure import devices_to_protect
from .partition import INHERIT, PASSED
from .primitives import SITE, fused_assert, unfused_assert
from .protect import protector_of, runs_subgraph
from .rewrite import find_tests, rewrite
from .state import CPP, TRITON, State, condition_device, protected_kinds, state_of, triton_device


def init(
    original: Function, graph: GraphLowering, gm: GraphModule, *args: object, **kwargs: object
) -> None:
    parent = getattr(graph, "parent", None)
    if parent is None:
        client.current.get().before_lowering(gm)
    found = find_tests(gm)
    if state := state_of(parent) or _new_state(graph, gm, **kwargs):
        rewrite(gm, found, state)
    original(graph, gm, *args, **kwargs)
    if state:
        state.attach(graph)
        protector_of(graph)


def _new_state(
    graph: GraphLowering,
    gm: GraphModule,
    aot_mode: object = False,
    is_backward: object = False,
    **_: object,
) -> State | None:
    devices = [condition_device(node) for module in graphs(gm) for node in checks(module.graph)]
    devices += [node.args[0] for node in calls(gm.graph, PASSED)]
    # AOTInductor's calls share nothing, and backward's indices follow forward's checks.
    may_follow = not (aot_mode or is_backward)
    devices += devices_to_protect(gm) if may_follow else []
    if not devices and not calls(gm.graph, INHERIT):
        return None
    # A record is ordered by one stream. With more in the graph, the host tests each condition.
    multi_stream = any("stream" in (node.meta.get("custom") or ()) for node in gm.graph.nodes)
    device = None if multi_stream else triton_device(devices)
    inherits = {TRITON} if device and not aot_mode else set()
    if may_follow and not config.cpp_wrapper:
        inherits |= {CPP} & protected_kinds()
    return State(graph, device, inherits)


def run_node(original: Function, graph: GraphLowering, node: Node) -> Any:
    if (state := state_of(graph)) is None:
        return original(graph, node)
    protector = protector_of(graph)
    with _lowering_of(graph, node):
        changed = protector.harmless_operands(node)
    operands = {operand: graph.env[operand] for operand in changed}
    start, code = len(graph.operations), state.next_code
    graph.env.update(changed)
    result = original(graph, node)
    graph.env.update(operands)
    if SITE in node.meta:  # The node is a check.
        return result
    operations = [op for op in graph.operations[start:] if not isinstance(op, ORDERING)]
    with _lowering_of(graph, node):
        protector.protect(node, operations, code)
        for operation in operations:
            if runs_subgraph(node, operation) and _runs_checks(node):
                protector.add_subgraph(operation)
        if node.op == "output":
            # A loop that goes on with bad values might never end.
            parent = getattr(graph, "parent", None)
            protector.finish(stop=parent is not None and is_loop(parent.current_node))
    return result


def _runs_checks(node: Node) -> bool:
    return any(calls(body.graph, fused_assert, unfused_assert) for body in bodies(node))


@contextmanager
def _lowering_of(graph: GraphLowering, node: Node) -> Iterator[None]:
    with (
        ir.IRNode.current_origins(OrderedSet([node])),
        graph.set_current_node(node),
        V.set_current_node(node),
    ):
        yield
