"""Look inside a `cond` that went wrong, by comparing its branch as a model of its own."""

from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node

from .._graph import ops
from .._graph.model import Model, copy_module
from .._hooks.programs import leaves
from .._judge.replay import replay


def taken_branch(
    reference: Model, ours: Node, candidate: Model, theirs: Node
) -> tuple[GraphModule, tuple[Any, ...], GraphModule | None]:
    """The reference's branch, its inputs, and the candidate's branch, as `compare` takes them."""
    reads = [node for node in ours.all_input_nodes if node.op != "get_attr"]
    values = {
        node: value.clone() if isinstance(value, torch.Tensor) else value
        for node, value, _ in replay(reference, reads, {})
    }
    predicate = ours.args[0]
    taken = 0 if (values[predicate] if isinstance(predicate, Node) else predicate) else 1
    branch, inputs = _branch(reference, ours, taken)
    other = None if candidate is reference else _branch(candidate, theirs, taken)[0]
    return branch, tuple(values.get(node, node) for node in inputs), other


def _branch(model: Model, cond: Node, taken: int) -> tuple[GraphModule, list[Any]]:
    """A branch that holds the weights among its operands, and the operands that are left."""
    body = copy_module(ops.bodies(cond)[taken])[0]
    return body, holding(body, model, leaves(list(cond.args[3:])))


def holding(body: GraphModule, model: Model, operands: list[Any]) -> list[Any]:
    """Make `body` hold those of its operands that are the model's weights. Returns the others."""
    placeholders, inputs = body.graph.find_nodes(op="placeholder"), []
    for node, operand in zip(placeholders, operands, strict=True):
        if operand in model.specs and model.specs[operand].kind != InputKind.USER_INPUT:
            body.register_buffer(node.name, model.values[operand].detach())
            with body.graph.inserting_after(placeholders[-1]):
                node.replace_all_uses_with(body.graph.get_attr(node.name))
        else:
            inputs.append((node, operand))
    for node in set(placeholders) - {node for node, _ in inputs}:
        body.graph.erase_node(node)
    body.recompile()
    return [operand for _, operand in inputs]
