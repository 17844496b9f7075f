"""Inline `no_grad` and `autocast` blocks, so that each op in them can be exposed."""

import torch
from torch.fx import GraphModule, Node

from .._hooks.programs import autocasts, leaves
from . import ops

#: For each kind of block, the position of its body among its arguments. The operands follow.
_BODY = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


def open_blocks(module: GraphModule) -> tuple[dict[Node, Node], list[Node]]:
    """Returns the node that now stands for each one that is gone, and the casts that were added."""
    graph = module.graph
    stands_for: dict[Node, Node] = {}
    autocast: dict[Node, None] = {}
    while blocks := [node for node in graph.nodes if ops.name(node) in _BODY]:
        for block in blocks:
            before = block.prev
            stands_for |= _inline(module, block)
            if ops.name(block) == "wrap_with_autocast" or block in autocast:
                autocast |= dict.fromkeys(_between(before, block))
            holder = block.args[_BODY[ops.name(block)]]
            graph.erase_node(block)
            graph.erase_node(holder)
            delattr(module, holder.target)
    for gone, node in stands_for.items():
        while node in stands_for:
            stands_for[gone] = node = stands_for[node]
    return stands_for, [cast for node in autocast if node not in stands_for for cast in _cast(node)]


def _inline(module: GraphModule, block: Node) -> dict[Node, Node]:
    graph, at, before = module.graph, _BODY[ops.name(block)], block.prev
    (body,), holder = ops.bodies(block), leaves(block.args[at])[0]
    operands = leaves(list(block.args[at + 1 :]))
    inner = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    taken = {node.name for node in graph.nodes if node is not block and node not in block.users}
    with graph.inserting_before(block):
        results = leaves(graph.graph_copy(body.graph, inner))
    for old in body.graph.nodes:
        if old.op not in ("placeholder", "output") and old.name not in taken:
            inner[old].name = old.name
    for node in _between(before, block):
        if node.op == "get_attr":
            path = f"{holder.target}_{node.target}"
            setattr(module, path, getattr(body, str(node.target)))
            node.target = path
    stands_for = {}
    for pick in list(block.users):
        stands_for[pick] = stands_for[block] = result = results[pick.args[1]]  # type: ignore[index]
        pick.replace_all_uses_with(result)
        graph.erase_node(pick)
    return stands_for


def _between(first: Node, last: Node) -> list[Node]:
    nodes = []
    while (first := first.next) is not last:
        nodes.append(first)
    return nodes


def _cast(node: Node) -> list[Node]:
    """Do in the graph what autocast does in the dispatcher: cast inputs to the result's type."""
    result = next(iter(leaves(node.meta.get("val"))), None)
    if not (isinstance(result, torch.Tensor) and result.is_floating_point()):
        return []
    floats = [
        n for n in node.all_input_nodes if ops.is_tensor(n) and n.meta["val"].is_floating_point()
    ]
    other = [n for n in floats if n.meta["val"].dtype != result.dtype]
    # A composite op has no rule of its own, but takes on that of the ops that it calls.
    composite = other == floats and "dtype" not in ops.arguments(node) and not ops.aliased(node)
    casts = []
    for read in other if autocasts(node, result.device) or composite else ():
        with node.graph.inserting_before(node):
            cast = node.graph.call_function(
                torch.ops.aten._to_copy.default, (read,), {"dtype": result.dtype}
            )
        cast.meta = node.meta | {"val": read.meta["val"].to(result.dtype)}
        node.replace_input_with(read, cast)
        casts.append(cast)
    return casts
