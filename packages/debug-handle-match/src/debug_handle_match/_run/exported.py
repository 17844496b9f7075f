"""A candidate that is an exported program, and runs on a backend."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Node

from .._child import Children
from .._graph import ops
from .._graph.align import align
from .._graph.model import Model
from .._judge.replay import region
from ..backends import Backend
from . import expose


class Exported:
    def __init__(
        self,
        reference: Model,
        model: Model,
        backend: Backend,
        children: Children,
        *,
        here: bool = False,
    ) -> None:
        self.reference, self.model, self.backend = reference, model, backend
        self._start = functools.partial(children.start, here=here)
        self.is_reference = model is reference
        #: What the backend did otherwise than stock, in the untouched lowering.
        self.departures: list[str] = []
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
        values = self.lower(self.model, [self.pairs[node] for node in nodes])
        return {node: values[self.pairs[node]] for node in nodes}

    def lower(self, model: Model, exposed: Collection[Node] = ()) -> dict[Node, Any]:
        job, wanted = expose.lowering(model, self.backend, exposed)
        with self._start(job) as result:
            return {n: x for n, x in zip(wanted, result(), strict=True) if isinstance(n, Node)}

    @contextmanager
    def untouched(self) -> Iterator[Callable[[], dict[Node, Any]]]:
        as_is = Model(self.model.program, as_is=True)
        twins = zip(self.model.specs, as_is.specs, strict=True)
        as_is.values = {new: self.model.values[old] for old, new in twins}

        def outputs() -> dict[Node, Any]:
            ends = zip(self.reference.outputs, values := result(), strict=True)
            self.departures = list(values.notes)
            return {node: value for node, value in ends if node in self.pairs}

        with self._start(expose.lowering(as_is, self.backend, [])[0]) as result:
            yield outputs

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
