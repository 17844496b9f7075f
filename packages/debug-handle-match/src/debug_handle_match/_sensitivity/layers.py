"""Group the sources of error into layers, and say what must be in float for each to go.

A quantizer marks a layer's input and its output. So an activation is quantized for as long as the
layer that makes it is, or any layer that reads it. A layer is known by its first op, its *head*.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from torch.fx import Node

from .._graph import ops
from .._source import place
from .sources import Quantizer, Weights

Source = Quantizer | Weights
_FUSED = {"batch_norm", "clamp", "hardtanh", "relu", "relu6"}
#: pt2e's quantizers hand an input's quantizer on to the results of these.
_SHARING = {"adaptive_avg_pool2d", "hardtanh", "mean", "relu"}
_SELECTING = {"clone", "max_pool1d", "max_pool2d", "max_pool3d"}


@dataclass
class Layers:
    #: By head, the sources that count as that layer's.
    sources: defaultdict[Node, list[Source]] = field(default_factory=lambda: defaultdict(list))
    #: By head, the nodes of the layer.
    nodes: defaultdict[Node, set[Node]] = field(default_factory=lambda: defaultdict(set))
    #: For each source, the heads that must all be in float for it to go.
    needs: dict[Source, frozenset[Node]] = field(default_factory=dict)
    #: The quantizers that get what another has put on the same grid, and so add nothing.
    repeats: set[Quantizer] = field(default_factory=set)

    def active(self, in_float: frozenset[Node]) -> set[Source]:
        return {source for source, heads in self.needs.items() if not heads <= in_float}


def group(quantizers: list[Quantizer], weights: list[Weights]) -> Layers:
    layers = Layers()
    heads: dict[Node, Node] = {}
    # A module that is called several times is quantized in all of its calls, or in none.
    calls: defaultdict[object, set[Node]] = defaultdict(set)
    siblings: dict[Node, set[Node]] = {}
    for source in weights:
        head = next((n for n in source.nodes if _weights(n, source)), source.nodes[0])
        siblings[head] = calls[place(head).module, _weights(head, source) or head]
        siblings[head].add(head)
        heads |= dict.fromkeys(source.nodes, head)
        layers.sources[head].append(source)
        layers.needs[source] = frozenset([head])
    read_by = {reader: q for q in quantizers for reader in q.readers}
    for reader in read_by:
        if reader.op == "call_function":
            heads.setdefault(reader, reader)

    chains: dict[Quantizer, list[Quantizer]] = {}
    firsts: dict[Quantizer, Quantizer] = {}
    for quantizer in sorted(quantizers, key=lambda q: q.value):
        node = quantizer.value
        while _only_moves(node) and node not in read_by:
            node = node.all_input_nodes[0]
        earlier = read_by[node] if _only_moves(node) else None
        is_repeat = earlier is not None and _grid(earlier) == _grid(quantizer)
        firsts[quantizer] = firsts[earlier] if earlier and is_repeat else quantizer
        chains.setdefault(firsts[quantizer], []).append(quantizer)

    for first, chain in chains.items():
        layers.repeats.update(chain[1:])
        readers = sorted({r for q in chain for r in q.readers if r in heads})
        needed = [heads[reader] for reader in readers if not _only_moves(reader)]
        if first.is_static and (maker := _maker(first.value, heads)):
            needed.insert(0, maker)
        owner = next(iter(needed or readers), first.value)
        if first.value in read_by and _inherits(first, read_by[first.value]):
            needed += sorted(layers.needs.get(read_by[first.value], ()))
        layers.nodes[owner].update([owner, *filter(_only_moves, readers)])
        layers.sources[owner] += chain
        layers.needs |= dict.fromkeys(chain, frozenset(needed or [owner]))
    for each, needs in layers.needs.items():
        layers.needs[each] = needs.union(*(siblings.get(head, ()) for head in needs))
    for node, head in heads.items():
        if head is not node or not _only_moves(node) or node in layers.sources:
            layers.nodes[head].add(node)
    return layers


def _maker(value: Node, heads: dict[Node, Node]) -> Node | None:
    """The layer that ends in this value. An activation function is a part of the op before it."""
    tail = []
    while value not in heads and ops.name(value) in _FUSED:
        tail.append(value)
        value = value.all_input_nodes[0]
    if value not in heads or _only_moves(value):
        return None
    heads |= dict.fromkeys(tail, heads[value])
    return heads[value]


def _inherits(output: Quantizer, source: Quantizer) -> bool:
    """Whether an op's result is quantized for as long as its input is, whatever a filter says."""
    op = output.value
    is_alone = len([node for node in op.all_input_nodes if ops.is_tensor(node)]) == 1
    return (
        output.is_static
        and is_alone
        and (ops.name(op) in _SHARING or _grid(output) == _grid(source))
    )


def _weights(node: Node, source: Weights) -> frozenset[Node]:
    placeholders = frozenset(read for read in node.all_input_nodes if read.op == "placeholder")
    return placeholders.difference(value for value, _ in source.inputs)


def _only_moves(node: Node) -> bool:
    """Whether each element of its result is one of its input's."""
    if node.op != "call_function" or ops.written(node):
        return False
    return ops.aliased(node) is not None or ops.name(node) in _SELECTING


def _grid(quantizer: Quantizer) -> object:
    return quantizer.apply.nodes[-1].args[1:]
