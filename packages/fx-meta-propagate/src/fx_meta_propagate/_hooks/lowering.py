"""Carry origins through ExecuTorch's lowering."""

import operator
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule, Node

from .._folding import foldable, keep_folded
from .._graphs import bare_operations, graphs, is_operation
from .._inherit import combine, fill, fill_from_neighbours, has_place, move_to
from .edits import listening


def run_pass(original: Callable[..., Any], self: Any, graph_module: GraphModule) -> Any:
    before = foldable(graph_module) if isinstance(graph_module, GraphModule) else []
    result = original(self, graph_module)
    after = getattr(result, "graph_module", None)
    keep_folded(before, after if isinstance(after, GraphModule) else graph_module)
    return result


def insert_delegate(
    original: Callable[..., None],
    submodule_program: Any,
    owning_program: Any,
    call_submodule_node: Node,
    submodule_output_node: Node,
    *args: Any,
    **kwargs: Any,
) -> None:
    """A delegate call merges the ops inside it, and each result belongs to the op that made it."""
    inside = [node for node in reversed(submodule_program.graph.nodes) if has_place(node)]
    results: Any = submodule_output_node.args[0]
    for user in call_submodule_node.users:
        if user.target is operator.getitem and has_place(result := results[user.args[1]]):
            move_to(user, result.meta)
    created: list[Node] = []
    with listening(call_submodule_node.graph, created.append, lambda node: None):
        own = submodule_program, owning_program, call_submodule_node, submodule_output_node
        original(*own, *args, **kwargs)
    for call in filter(is_operation, created) if inside else ():
        fill(call, combine(inside))


def to_executorch(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The last passes add nodes that allocate an op's result, or write one back to a buffer."""
    manager = original(*args, **kwargs)
    for method in manager.methods:
        for graph in graphs(manager.exported_program(method)):
            fill_from_neighbours(bare_operations(graph))
    return manager
