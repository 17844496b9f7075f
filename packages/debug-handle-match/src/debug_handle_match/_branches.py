"""Look inside a `cond` that went wrong, by comparing its branch as a model of its own."""

from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.fx import Node

from . import _ops
from ._model import Model
from ._replay import replay


class _Branch(torch.nn.Module):
    """A branch that holds the weights among its operands, and takes the others as inputs."""

    def __init__(self, model: Model, cond: Node, taken: int) -> None:
        super().__init__()
        self.body = _ops.bodies(cond)[taken]
        self.operands: list[Node] = list(cond.args[3])  # type: ignore[arg-type]
        self.inputs = []
        for node in self.operands:
            if node in model.specs and model.specs[node].kind != InputKind.USER_INPUT:
                self.register_buffer(node.name, model.values[node].detach())
            else:
                self.inputs.append(node)

    def forward(self, *inputs: Any) -> Any:
        given = dict(zip(self.inputs, inputs, strict=True))
        return self.body(
            *(given[n] if n in given else getattr(self, n.name) for n in self.operands)
        )


def taken_branch(
    reference: Model, ours: Node, candidate: Model, theirs: Node
) -> tuple[torch.nn.Module, tuple[Any, ...], torch.nn.Module | None]:
    """The reference's branch, its inputs, and the candidate's branch, as `compare` takes them."""
    reads = [node for node in ours.all_input_nodes if node.op != "get_attr"]
    values = {
        node: value.clone() if isinstance(value, torch.Tensor) else value
        for node, value, _ in replay(reference, reads, {})
    }
    predicate = ours.args[0]
    taken = 0 if (values[predicate] if isinstance(predicate, Node) else predicate) else 1
    branch = _Branch(reference, ours, taken)
    other = None if candidate is reference else _Branch(candidate, theirs, taken)
    return branch, tuple(values[node] for node in branch.inputs), other
