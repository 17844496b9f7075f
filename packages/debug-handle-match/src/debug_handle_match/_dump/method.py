"""A method of an ETRecord, and a run's values as those of the method's reference."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from .._errors import blaming, needing
from .._graph import ops
from .._graph.align import align
from .._graph.model import Model, inputs
from .._hooks.programs import nest
from .._judge.distance import distance
from .._judge.replay import Failure, region, replay
from .._match import Sketch, sketch
from .etdump import File
from .events import Events

#: By name, what each mutable buffer holds. It is None where that is not known.
State = Mapping[str, torch.Tensor | None]


class Method:
    def __init__(self, etrecord: File, name: str) -> None:
        with needing("executorch"):
            from .._hooks import etrecord as reader
        with blaming(f"the ETRecord {etrecord} can't be read"):
            self.record = record = reader.read(etrecord, name)
            #: The record's other methods.
            self.siblings = [other for other in reader.methods(etrecord) if other != name]
        self.etrecord, self.name = etrecord, name
        self.reference = self.edge = Model(record.reference)
        self.reference.readers = record.weights
        #: The reference's node for each edge node that has one.
        self.ours = {node: node for node in self.edge.graph.nodes}
        if record.edge is not record.reference:
            self.edge = Model(record.edge)
            pairs = align(self.reference, self.edge).items()
            self.ours = {theirs: node for node, theirs in pairs if node.op == "call_function"}
        results: Any = self.edge.graph.output_node().args[0]
        ends = zip(record.edge.graph_signature.output_specs, results, strict=True)
        #: By name, the edge node that holds the new value of each mutable buffer.
        self.updates: dict[str, Node] = {
            str(spec.target): node for spec, node in ends if spec.kind == OutputKind.BUFFER_MUTATION
        }
        #: By name, the reference's placeholders of those buffers.
        self.buffers = {
            str(s.target): node
            for node, s in self.reference.specs.items()
            if s.target in self.updates
        }
        #: Those of them whose value at the start of the run is not known.
        self.unknown: set[Node] = set()

    def bind(self, args: Any, kwargs: Mapping[str, Any] | None) -> None:
        program = self.record.reference
        if args is None and kwargs is None and self.record.inputs is not None:
            with blaming("the record's representative inputs don't fit its program"):
                args, kwargs = nest(program, self.record.inputs)
        self.reference.bind(*inputs(program, args, kwargs))

    def start_from(self, state: State) -> None:
        """A buffer that has no value in `state` gets the one that it was exported with."""
        known = {name: value for name, value in state.items() if value is not None}
        readers = {name: functools.partial(torch.clone, value) for name, value in known.items()}
        self.reference.readers = self.record.weights | readers
        self.unknown = {self.buffers[name] for name in state.keys() - known.keys()}

    def sketches(self, nodes: Collection[Node]) -> dict[Node, Sketch]:
        theirs = {self.ours[node]: node for node in nodes if node in self.ours}
        found = {theirs[n]: sketch(value) for n, value, _ in replay(self.reference, theirs, {})}
        self.reference.layouts.clear()  # Another run may have other sizes.
        return found


class Reading:
    """What one run logged, if it was a run of `method`, whose inputs must be bound."""

    def __init__(self, method: Method, events: Events) -> None:
        self.method, self.events = method, events
        values, self.strays = events.values(method.sketches)
        outputs = events.outputs() or {}
        #: An output is logged twice: by its instruction, and at the end.
        self.contradicts_itself = any(
            not same(values[node], value) for node, value in outputs.items() if node in values
        )
        values |= outputs
        paired = {node: method.ours[node] for node in values if node in method.ours}
        self.seen = {ours: values[node] for node, ours in paired.items()}
        self.declared = {o: n.meta["val"].dtype for n, o in paired.items() if ops.is_tensor(n)}
        #: The mutable buffers as the run left them.
        self.state: State = {name: values.get(node) for name, node in method.updates.items()}

    def logged_inputs(self) -> dict[Node, list[Any]]:
        """For each input that a delegate read, the values that it must be among."""
        model = self.method.reference
        return {
            ours: logged
            for ours, theirs in zip(model.inputs, self.method.edge.inputs, strict=True)
            if ops.is_tensor(ours) and (logged := self.events.delegate_inputs(theirs))
        }

    def gap(self, sources: Collection[Node], but: Collection[Node] = ()) -> float:
        """The mean error, each at most 1, of the ops that read some `sources` and none of `but`.

        It is NaN if there are no such ops.
        """
        model = self.method.reference
        seen = {node: value for node, value in self.seen.items() if torch.is_tensor(value)}
        reads = {node: set(region(model, node, seen)[1]) for node in seen}
        readers = [n for n in seen if reads[n].intersection(sources) and reads[n].isdisjoint(but)]
        model.layouts = {node: torch.empty_like(x, device="meta") for node, x in seen.items()}
        gaps = [
            1.0 if isinstance(ours, Failure) else min(1.0, distance(seen[node], ours))
            for node, ours, _ in replay(model, readers, seen)
        ]
        model.layouts = {}
        return sum(gaps) / len(gaps) if gaps else math.nan


def same(value: Any, other: Any) -> bool:
    if not (torch.is_tensor(value) and torch.is_tensor(other)):
        return False
    alike = other.dtype == value.dtype and other.shape == value.shape
    return alike and torch.allclose(value, other, rtol=0, atol=0, equal_nan=True)
