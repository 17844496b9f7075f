"""Cut a few ops out of a graph, and find the fewest that still show a fault."""

import bisect
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from .._hooks.dispatch import is_alias, outside_transforms, version
from .._hooks.programs import leaves
from .._whole.state import copies
from . import ops

T = TypeVar("T")
_ONE_BY_ONE = 8


def shrink(items: list[T], shows: Callable[[list[T]], bool]) -> list[T]:
    """Given that `items` show a fault, a short run of them that does too, found by bisection."""
    end = bisect.bisect(range(1, len(items)), False, key=lambda i: shows(items[:i])) + 1
    # The last op is most often at fault alone, so the shortest runs are tried first.
    short = next((n for n in (1, 2) if n >= end or shows(items[end - n : end])), None)
    starts = range(1, end - 2)
    start = (
        end - short
        if short
        else bisect.bisect(starts, False, key=lambda i: not shows(items[i:end]))
    )
    kept = items[start:end]
    for item in kept[1:-1][:_ONE_BY_ONE]:  # Ops of other branches may lie between the two ends.
        if shows(fewer := [other for other in kept if other is not item]):
            kept = fewer
    return kept


def traced_value(node: Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def calls(graph: Graph) -> list[Node]:
    """The nodes that work on tensors. Those that pick a result or compute a size go with them."""
    return [node for node in graph.nodes if _is_call(node)]


def with_views(graph: Graph, chosen: Collection[Node]) -> list[Node]:
    """Add the views that they read, since a compiler can't see that an input is one."""
    inside = set(chosen)
    for node in reversed(graph.nodes):
        if _is_view(node) and not inside.isdisjoint(node.users):
            inside.add(node)
    return [node for node in graph.nodes if node in inside]


def cut(
    module: GraphModule, inputs: list[Any], chosen: Collection[Node]
) -> tuple[GraphModule, dict[Node, Any]]:
    """A graph of the `chosen` calls alone, and a copy of each value that it reads from others.

    The whole graph is run on `inputs` to learn those.
    """
    inside = dict.fromkeys(with_views(module.graph, chosen))
    for node in module.graph.nodes:
        if node.op.startswith("call") and not _is_call(node):
            reads = node.all_input_nodes
            if any(read in inside for read in reads) or (_sets_mode(node) and not reads):
                inside[node] = None
    part, reads = excerpt(module, [node for node in module.graph.nodes if node in inside])
    values = _values(module, inputs, inside, set(reads))
    return part, {read: values[read] for read in reads}


def excerpt(module: GraphModule, nodes: list[Node]) -> tuple[GraphModule, list[Node]]:
    """A graph of `nodes` that returns what others read of them, and the nodes that it takes."""
    graph, inside = Graph(), set(nodes)
    edge = dict.fromkeys(r for node in nodes for r in node.all_input_nodes if r not in inside)
    reads = [node for node in edge if not _is_subgraph(module, node)]
    new = {node: graph.placeholder(node.name) for node in reads}
    for node in reads:
        new[node].meta, new[node].target = dict(node.meta), new[node].name
    for node in (*(read for read in edge if read not in new), *nodes):
        new[node] = graph.node_copy(node, new.__getitem__)
    ends = (n for n in nodes if not inside >= n.users.keys() or n is nodes[-1])
    graph.output(tuple(new[n] for n in ends if isinstance(traced_value(n), torch.Tensor)))
    return GraphModule(module, graph), reads


def within(node: Node) -> list[Node]:
    """The calls in the subgraphs that `node` runs."""
    return [inner for body in ops.bodies(node) for inner in calls(body.graph)]


def _is_call(node: Node) -> bool:
    if not node.op.startswith("call"):
        return False
    if node.target is operator.getitem and not torch.is_tensor(
        traced_value(node.all_input_nodes[0])
    ):
        return False
    is_size = isinstance(traced_value(node), torch.SymInt | int) and "size" in str(node.target)
    return not is_size and any(
        torch.is_tensor(value)
        for other in (node, *node.all_input_nodes)
        for value in leaves(traced_value(other))
    )


def _is_view(node: Node) -> bool:
    value = traced_value(node)
    if not (node.op.startswith("call") and torch.is_tensor(value) and node.all_input_nodes):
        return False
    source = traced_value(node.all_input_nodes[0])
    return torch.is_tensor(source) and source is not value and is_alias(value, source)


def _sets_mode(node: Node) -> bool:
    """Such as entering autocast or `no_grad`, which holds for every later op."""
    return not isinstance(traced_value(node), torch.SymInt | torch.SymFloat | torch.SymBool)


def _is_subgraph(module: GraphModule, node: Node) -> bool:
    held = ops.attribute(module, node) if node.op == "get_attr" else None
    return isinstance(held, GraphModule)


def _values(
    module: GraphModule, inputs: list[Any], inside: Mapping[Node, None], wanted: set[Node]
) -> dict[Node, Any]:
    """Each wanted value as its first reader `inside` saw it."""
    values: dict[Node, Any] = {}
    storages: dict[int, Any] = {}

    class Keeper(Interpreter):
        def run_node(self, n: Node) -> Any:
            fresh = [r for r in n.all_input_nodes if n in inside and r in wanted - values.keys()]
            with outside_transforms():
                values.update({read: copies(self.env[read], storages) for read in fresh})
            reads = [r for r in n.all_input_nodes if r in values and torch.is_tensor(self.env[r])]
            before = {read: version(self.env[read]) for read in reads if n in inside}
            result = super().run_node(n)
            for read, number in before.items():
                seen.setdefault(read, (self.env[read], number))
            return result

    seen: dict[Node, tuple[torch.Tensor, int]] = {}
    Keeper(module).run(*inputs)
    for read, (original, number) in seen.items():
        if not original.is_leaf and version(original) > number:  # A leaf can't be written in place.
            with torch.enable_grad():
                values[read] = values[read].clone()
    return values
