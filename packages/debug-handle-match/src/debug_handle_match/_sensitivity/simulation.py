"""Run the float graph with any of the quantized model's sources of error switched on."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from .._graph import ops
from .._graph.model import Model
from .layers import Source
from .sources import Quantizer, Weights, call

Errors = dict[str, torch.Tensor]
#: Is given a source, the float value, and the errors that the source would add, by kind.
Visit = Callable[[Source, torch.Tensor, Errors], torch.Tensor]


class Simulation:
    def __init__(
        self, model: Model, sources: Collection[Source], ends: Sequence[Node] | None = None
    ) -> None:
        self.model, self._ends = model, ends
        self._weights = {s.nodes[-1]: s for s in sources if isinstance(s, Weights)}
        self._quantizers = {
            (s.value, reader): s
            for s in sources
            if isinstance(s, Quantizer)
            for reader in s.readers
        }
        self._reads = {node: node.all_input_nodes for node in model.graph.nodes}
        for node, source in self._weights.items():
            self._reads[node] = [*self._reads[node], *(value for value, _ in source.inputs)]
        self._reads[model.graph.output_node()] += ends or ()
        self._uses = Counter(read for reads in self._reads.values() for read in reads)

    def run(self, inputs: Sequence[Any], on: Collection[Source], visit: Visit | None = None) -> Any:
        """The outputs. With `visit`, that decides what becomes of the value at each source."""
        model, uses = self.model, self._uses.copy()
        given = model.values | dict(zip(model.inputs, inputs, strict=True))
        values: dict[Node, Any] = {}
        quantized: defaultdict[Node, dict[Quantizer, Any]] = defaultdict(dict)

        def through(value: Node, source: Quantizer | None) -> Any:
            x = values[value]
            if source is None or source not in on:
                return x
            if source not in quantized[value]:
                y = visit(source, x, _activation_errors(source, x)) if visit else source.apply(x)
                quantized[value][source] = y
            return quantized[value][source]

        def read(node: Node, value: Node) -> Any:
            x = through(value, source := self._quantizers.get((value, node)))
            is_shared = source in on and len(source.readers) > 1  # type: ignore[union-attr]
            return x.clone() if is_shared and value in model.memory.writes.get(node, ()) else x

        for node, reads in self._reads.items():
            reader = lambda value, node=node: read(node, value)  # noqa: E731
            source = self._weights.get(node)
            if node.op == "output" and self._ends:
                return list(map(reader, self._ends))
            if node.op == "output":
                return model.returned(map_arg(node.args[0], reader))
            if node.op == "get_attr":
                values[node] = ops.attribute(model.module, node)
            elif node.op == "placeholder":
                x = given[node].detach() if torch.is_tensor(given[node]) else given[node]
                values[node] = x.clone() if node in model.memory.overwritten else x
            elif source is None or source not in on:
                values[node] = call(node, reader)
            elif visit is None:
                values[node] = source.apply(*(through(*pair) for pair in source.inputs))
            else:
                operands = [values[value] for value, _ in source.inputs]
                theirs = _results(source, operands)
                values[node] = call(node, reader)
                values[node] = visit(source, values[node], _weight_errors(values[node], *theirs))
            for value in reads:
                uses[value] -= 1
                if not uses[value]:
                    del values[value]
                    quantized.pop(value, None)
        raise AssertionError("a graph ends with its output")


@torch.no_grad()
def _activation_errors(source: Quantizer, x: torch.Tensor) -> Errors:
    inside = source.clipped(x)
    errors = {"rounding": source.apply(x) - inside}
    return errors if inside is x else errors | {"clipping": inside - x}


@torch.no_grad()
def _results(source: Weights, operands: list[Any]) -> tuple[torch.Tensor, torch.Tensor | None]:
    return source.apply(*operands), source.alone and source.alone(*operands)


@torch.no_grad()
def _weight_errors(ours: torch.Tensor, theirs: torch.Tensor, alone: torch.Tensor | None) -> Errors:
    if alone is None:
        return {"weights": theirs - ours}
    return {"weights": alone - ours, "rounding": theirs - alone}
