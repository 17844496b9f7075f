"""A candidate that is an exported program, and runs on a backend."""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from .._graph import ops
from .._graph.align import align
from .._graph.model import Model
from .._judge.replay import region
from ..backends import Backend
from . import expose


class Exported:
    def __init__(self, reference: Model, model: Model, backend: Backend) -> None:
        self.reference, self.model, self.backend = reference, model, backend
        self.is_reference = model is reference
        #: Our node for each of the reference's.
        self.pairs = (
            {node: node for node in model.graph.nodes if node.op == "call_function"}
            if self.is_reference
            else align(reference, model, expose.unexposable(model))
        )
        self.dtypes = {
            theirs: ours.meta["val"].dtype if ops.is_tensor(ours) else None
            for theirs, ours in self.pairs.items()
        }

    def run(self, nodes: Collection[Node]) -> dict[Node, Any]:
        values = expose.run(self.model, self.backend, [self.pairs[node] for node in nodes])
        return {node: values[self.pairs[node]] for node in nodes}

    def run_untouched(self) -> dict[Node, Any]:
        as_is = Model(self.model.program, as_is=True)
        twins = zip(self.model.specs, as_is.specs, strict=True)
        as_is.values = {new: self.model.values[old] for old, new in twins}
        values = expose.run(as_is, self.backend, [])
        ends = zip(self.reference.outputs, as_is.outputs, strict=True)
        return {node: values[ours] for node, ours in ends if node in self.pairs}

    def quantized(self, nodes: Collection[Node]) -> set[Node]:
        if self.is_reference or any(map(ops.is_quantized, self.reference.graph.nodes)):
            return set()
        ours = _quantized(self.model, {self.pairs[node] for node in nodes})
        theirs = _quantized(self.reference, nodes)
        return {node for node in nodes if self.pairs[node] in ours and node not in theirs}


def _quantized(model: Model, known: Collection[Node]) -> set[Node]:
    """The `known` values whose own ops are quantized ones, or read a weight of one-byte numbers."""
    from_inputs = set(model.inputs)
    marked = set()
    for node in model.graph.nodes:
        if not from_inputs.isdisjoint(node.all_input_nodes):
            from_inputs.add(node)
        dtype = node.meta["val"].dtype if ops.is_tensor(node) else torch.bool
        is_narrow = dtype != torch.bool and dtype.itemsize == 1
        if ops.is_quantized(node) or (is_narrow and node not in from_inputs):
            marked.add(node)
    found = set()
    for node in known if marked else ():
        inside, reads = region(model, node, known)
        if marked.intersection([*inside, *(read for read in reads if read not in known)]):
            found.add(node)
    return found
