"""The indices inside `flex_attention`'s mods, whose kernel reads them with no test.

A mod is a graph on scalars, which can't hold a check. So its indexing is repeated before the op, on
whole ranges of positions that broadcast against each other, where the usual checks find it.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from .._ir.conditions import is_pointwise, packet

aten = torch.ops.aten

Add = Callable[..., Node]


class _Partial(NamedTuple):
    """`table[b]`, on the way to `table[b][h]`."""

    table: Node
    indices: list[Node]


class _Unsupported(Exception):
    pass


def repeat_indexing(node: Node, add: Add) -> list[Node]:
    """Returns the indexing nodes that it has added, in order. `add` puts a call before `node`."""
    query, key, _, score_mod, block_mask, _, _, score_inputs, mask_inputs = node.args
    sizes = [(query, 0), (query, 1), (query, 2), (key, 2)]
    positions: list[Any] = []
    for dim, (tensor, at) in enumerate(sizes):
        value = tensor.meta["val"]  # type: ignore[union-attr]
        size = (
            value.shape[at]
            if isinstance(value.shape[at], int)
            else add(aten.sym_size.int, tensor, at)
        )
        options = {"start": 0, "step": 1, "dtype": torch.int32, "requires_grad": False}
        line = add(torch.ops.prims.iota.default, size, device=value.device, **options)
        positions.append(add(aten.view.default, line, [-1 if d == dim else 1 for d in range(4)]))
    mask = _Mod(block_mask[-1], [*positions, *mask_inputs], add, None)  # type: ignore[index,misc]
    score = _Mod(score_mod, [None, *positions, *score_inputs], add, mask)  # type: ignore[misc]
    for mod in (mask, score):
        mod.repeat_indexing()
    return sorted([*mask.indexing, *score.indexing])


class _Mod:
    def __init__(self, body: Any, inputs: list[Any], add: Add, mask: _Mod | None) -> None:
        self._graph = attrgetter(body.target)(body.graph.owning_module).graph
        self._values = dict(zip(self._graph.find_nodes(op="placeholder"), inputs, strict=True))
        self._add, self._mask = add, mask
        self.indexing: list[Node] = []

    def repeat_indexing(self) -> None:
        for node in self._graph.nodes:
            if packet(node) is aten.index:
                self._try(node)

    def _try(self, node: Any) -> Any:
        try:
            return self._repeated(node)
        except _Unsupported:
            return None

    def _repeated(self, node: Node) -> Any:
        if node not in self._values:
            self._values[node] = self._index(node) if packet(node) is aten.index else self._op(node)
        if self._values[node] is None:  # It is the score.
            raise _Unsupported
        return self._values[node]

    def _op(self, node: Node) -> Node:
        is_constant = packet(node) in (aten.full, aten.scalar_tensor)
        is_cast = packet(node) is torch.ops.prims.convert_element_type
        if not (is_pointwise(node) or is_constant or is_cast) or node.meta["val"].ndim:
            raise _Unsupported
        args, kwargs = map_arg((node.args, node.kwargs), self._repeated)
        return self._add(node.target, *args, **kwargs)

    def _index(self, node: Any) -> Any:
        if None in node.args[1]:
            raise _Unsupported
        table, indices = self._repeated(node.args[0]), list(map(self._repeated, node.args[1]))
        if isinstance(table, _Partial):
            indices, table = table.indices + indices, table.table
        if node.meta["val"].ndim:
            return _Partial(table, indices)
        # A score that is masked out may index where it likes.
        if self._mask and (kept := self._mask.result()):
            indices = [self._add(aten.mul.Tensor, index, kept) for index in indices]
        self.indexing.append(result := self._add(aten.index.Tensor, table, indices))
        result.meta["stack_trace"] = node.meta.get("stack_trace") or result.meta.get("stack_trace")
        return result

    def result(self) -> Node | None:
        """None if it keeps every score."""
        (output,) = self._graph.output_node().all_input_nodes
        return None if packet(output) is aten.full else self._try(output)
