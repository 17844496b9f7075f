"""Find and add the nodes of FX graphs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node


def graphs(gm: GraphModule) -> Iterator[GraphModule]:
    """The module and the bodies of its higher-order ops."""
    return (module for module in gm.modules() if isinstance(module, GraphModule))


def all_nodes(gm: GraphModule) -> list[Node]:
    return [node for module in graphs(gm) for node in module.graph.nodes]


def bodies(node: Node) -> Iterator[GraphModule]:
    """The graphs that a higher-order op runs, with those nested in them."""
    owner = node.graph.owning_module
    if isinstance(node.target, torch._ops.HigherOrderOperator) and owner is not None:
        for operand in node.all_input_nodes:
            body = attrgetter(str(operand.target))(owner) if operand.op == "get_attr" else None
            if isinstance(body, GraphModule):
                yield from graphs(body)


def calls(graph: Graph, *targets: Any) -> list[Any]:
    """The nodes that call any of the targets, in order."""
    return sorted(n for op in targets for n in graph.find_nodes(op="call_function", target=op))


def call_before(node: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    with node.graph.inserting_before(node):
        return node.graph.call_function(target, args, kwargs)


def name_of(node: Node) -> str:
    return getattr(node.target, "__name__", "")


def arguments(node: Node) -> dict[str, Any]:
    """The arguments that an ATen op was given, by name."""
    return named(node.target, node.args, node.kwargs)


def named(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in op._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def is_mutable(op: OpOverload) -> bool:
    return hasattr(op, "_schema") and op._schema.is_mutable


def op_name(meta: Mapping[str, object], target: object) -> str:
    """The ATen op that a node is, or is a part of."""
    op = meta.get("original_aten") or target
    return str(getattr(op, "__name__", op)).partition(".")[0]
