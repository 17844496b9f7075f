"""The two sources of a quantized model's error, each tied to a place in the float graph."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from .._errors import InputError
from .._graph import ops
from .._graph.align import pair
from .._graph.memory import Memory
from .._graph.model import Model
from .._hooks.programs import leaves
from .._judge.replay import region


class Quantized:
    """The candidate's graph. pt2e's own module is used as it is, as an export would take longer."""

    def __init__(self, model: Model | GraphModule) -> None:
        self.graph = model.graph
        if isinstance(model, Model):
            self.inputs, self.outputs, module = model.inputs, model.outputs, model.module
            named = {n: spec.target for n, spec in model.specs.items() if n not in self.inputs}
            self.constants = {node: model.values[node] for node in named}
        else:
            self.inputs, module = self.graph.find_nodes(op="placeholder"), model
            self.outputs, named, self.constants = (
                leaves(list(self.graph.output_node().args)),
                {},
                {},
            )
        for node in self.graph.find_nodes(op="get_attr", sort=False):
            named[node] = str(node.target)
            self.constants[node] = ops.attribute(module, node)
        #: The name of each weight or buffer in its model.
        self.names = named
        self._written = {n for n in Memory(self.graph).overwritten if n.op != "call_function"}

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        given = self.constants | dict(zip(self.inputs, inputs, strict=True))
        values = {n: x.clone() if n in self._written else x for n, x in given.items()}
        nodes = [node for node in self.graph.nodes if node.op == "call_function"]
        last_reader = {read: node for node in self.graph.nodes for read in node.all_input_nodes}
        for node in nodes:
            values[node] = call(node, values.__getitem__)
            for read in node.all_input_nodes:
                if last_reader[read] is node:
                    del values[read]
        return list(map_arg(self.outputs, values.__getitem__))

    def function(self, end: Node, known: Container[Node]) -> "Excerpt":
        inside, reads, todo = {end}, set(), [end]
        while todo:
            for node in todo.pop().all_input_nodes:
                if node in known or node.op != "call_function":
                    reads.add(node)
                elif node not in inside:
                    inside.add(node)
                    todo.append(node)
        constants = {node: self.constants[node] for node in reads if node in self.constants}
        return Excerpt(sorted(inside), sorted(reads - constants.keys()), constants)


def call(node: Node, read: Callable[[Node], Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), read)
    return node.target(*args, **kwargs)  # type: ignore[operator]


@dataclass
class Excerpt:
    """Some nodes as a function of those that they read."""

    nodes: list[Node]
    reads: list[Node]
    constants: Mapping[Node, Any]

    def __call__(self, *inputs: Any) -> Any:
        values = {**self.constants, **dict(zip(self.reads, inputs, strict=True))}
        for node in self.nodes:
            values[node] = call(node, values.__getitem__)
        return values[self.nodes[-1]]


@dataclass(eq=False)
class Quantizer:
    """Rounds and clips an activation, on its way to some of the ops that read it."""

    value: Node
    apply: Excerpt
    readers: list[Node] = field(default_factory=list)
    _bounds: Any = None

    @property
    def is_static(self) -> bool:
        return all(
            ops.name(n).startswith(("quantize", "dequantize", "fake")) for n in self.apply.nodes
        )

    def clipped(self, x: torch.Tensor) -> torch.Tensor:
        """`x` itself if all of it is in range. A range that is chosen at run time fits it."""
        if not self.is_static or not x.numel():
            return x
        if self._bounds is None:
            huge = min(torch.finfo(x.dtype).max, 1e30)
            low, high = (self.apply(torch.full_like(x, sign * huge)) for sign in (-1, 1))
            if high.min() != high.max():  # Each channel has its own.
                return x.clamp(low, high)
            self._bounds = low.min().item(), high.max().item()
        (low, high), (least, most) = self._bounds, x.aminmax()
        return x if low <= least and most <= high else x.clamp(low, high)


@dataclass(eq=False)
class Weights:
    """Some ops of the reference, which the candidate computes from other weights."""

    nodes: list[Node]
    apply: Excerpt
    #: For each of its inputs, the reference's node and the quantizer that it passes through.
    inputs: Sequence[tuple[Node, Quantizer | None]]
    #: If the candidate's ops quantize their input themselves, the same without that.
    alone: Callable[..., Any] | None = None


def find(reference: Model, candidate: Quantized) -> tuple[list[Quantizer], list[Weights]]:
    if len(reference.outputs) != len(candidate.outputs):
        raise InputError(
            f"the quantized model has {len(candidate.outputs)} outputs,"
            f" and the reference has {len(reference.outputs)}"
        )
    origins = _origins(candidate.graph)
    ours = _counterparts(reference, candidate, origins)
    origins = {end: origin for end, origin in origins.items() if origin in ours}
    known, paired = ours.keys() | origins.keys(), set(ours.values())
    quantizers: dict[Node, Quantizer] = {}

    def quantizer(end: Node) -> Quantizer:
        # pt2e gives each reader a dequantize of its own.
        key = end.all_input_nodes[0] if ops.name(end).startswith("dequantize") else end
        if key not in quantizers:
            origin = origins[end]
            quantizers[key] = Quantizer(ours[origin], candidate.function(end, [origin]))
        return quantizers[key]

    changed = []
    for theirs, node in ours.items():
        if theirs.op != "call_function" or node.op != "call_function":
            continue
        apply, (nodes, reads) = candidate.function(theirs, known), region(reference, node, paired)
        inputs = [
            (ours[origins[n]], quantizer(n)) if n in origins else (ours[n], None)
            for n in apply.reads
        ]
        for value, through in inputs:
            if through:
                through.readers += [n for n in nodes if value in n.all_input_nodes]
        weights = {
            n: reference.values[n] for n in reads if n in reference.specs and n not in paired
        }
        if any(map(ops.is_quantized, apply.nodes)) or not _same(weights, apply.constants):
            changed.append(Weights(nodes, apply, inputs))
            changed[-1].alone = _with_float_inputs(changed[-1], weights, reference, candidate)
    for end in candidate.outputs:
        if isinstance(end, Node) and end in origins:
            quantizer(end).readers.append(reference.graph.output_node())
    return [q for q in quantizers.values() if q.readers], changed


def _origins(graph: Graph) -> dict[Node, Node]:
    """For each value that has been quantized and dequantized, the value that it was."""
    found: dict[Node, Node] = {}
    for node in graph.nodes:
        if ops.dequantizes(node):
            source = node.all_input_nodes[0]
            if not ops.name(node).startswith("fake"):
                source = source.all_input_nodes[0] if ops.quantizes(source) else None
            if source is not None:
                found[node] = found.get(source, source)
    return found


def _counterparts(
    reference: Model, candidate: Quantized, origins: Mapping[Node, Node]
) -> dict[Node, Node]:
    """The reference's node for each of the candidate's, seen through its quantizers."""
    plain = Graph()
    twins: dict[Node, Node] = {}
    for node in candidate.graph.nodes:
        if node in origins:
            twins[node] = twins[origins[node]]
        elif node.op != "output" and all(read in twins for read in node.all_input_nodes):
            twins[node] = plain.node_copy(node, twins.__getitem__)
    ends = [twins[n] if isinstance(n, Node) else None for n in candidate.outputs]
    plain.output(ends)
    for node in reversed(plain.nodes):
        if not node.users and node.op == "call_function" and not ops.written(node):
            plain.erase_node(node)
    originals = {twin: node for node, twin in twins.items() if node not in origins}

    inputs = dict(zip(candidate.inputs, reference.inputs, strict=True))
    state = {spec.target: node for node, spec in reference.specs.items() if spec.target}
    given = {node: state[name] for node, name in candidate.names.items() if name in state} | inputs
    last = _last_of_each_call(reference.graph)
    pairs = pair(
        reference.graph,
        plain,
        {twins[theirs]: node for theirs, node in given.items()},
        {n: last[key] for key, n in _last_of_each_call(plain).items() if key in last},
        {a: b for a, b in zip(ends, reference.outputs, strict=True) if a and isinstance(b, Node)},
        stale=reference.memory.tangled & reference.memory.overwritten,
    )
    found = {originals[t]: node for node, t in pairs.items() if node.op == "call_function"}
    return dict(sorted((found | inputs).items()))


def _last_of_each_call(graph: Graph) -> dict[Any, Node]:
    """The result of each call of a module that has none inside it, whatever ops make it."""
    calls: defaultdict[Any, list[Node]] = defaultdict(list)
    outer = set()
    for node in graph.nodes:
        if node.op == "call_function" and ops.is_tensor(node):
            stack = (node.meta.get("nn_module_stack") or {}).items()
            keys = [(path, key.partition("@")[2]) for key, (path, _) in stack]
            outer.update(keys[:-1])
            for key in keys[-1:]:
                calls[key].append(node)
    return {key: nodes[-1] for key, nodes in calls.items() if key not in outer}


def _same(ours: Mapping[Node, Any], theirs: Mapping[Node, Any]) -> bool:
    left, right = ([x for x in side.values() if torch.is_tensor(x)] for side in (ours, theirs))
    return len(left) == len(right) and all(any(_equal(a, b) for a in left) for b in right)


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or (not is_packed(b) and a.dtype == b.dtype and torch.equal(a, b))


def is_packed(x: object) -> bool:
    """Whether it is one of torchao's tensor subclasses."""
    return hasattr(x, "__tensor_flatten__")


def _with_float_inputs(
    source: Weights, weights: Mapping[Node, Any], reference: Model, candidate: Quantized
) -> Callable[..., Any] | None:
    """The reference's ops on the candidate's weights, for ops that have no dequantize in them."""
    packed = {candidate.names[n]: x for n, x in source.apply.constants.items() if is_packed(x)}
    swaps = {n: packed[name] for n in weights if (name := reference.specs[n].target) in packed}
    if not swaps or not any(map(ops.quantizes, source.apply.nodes)):
        return None

    def alone(*inputs: Any) -> Any:
        unpacked = {node: x.dequantize().to(weights[node].dtype) for node, x in swaps.items()}
        reads = [node for node, _ in source.inputs]
        return Excerpt(source.nodes, reads, {**weights, **unpacked})(*inputs)

    with contextlib.suppress(RuntimeError):  # Not every subclass can be dequantized.
        next(iter(swaps.values())).dequantize()
        return alone
    return None
