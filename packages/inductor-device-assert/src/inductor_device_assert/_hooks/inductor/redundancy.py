"""Which of a graph's tests can't be the first to fail: those proved true, and repeats."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Graph, Node

from ..._conditions import Test
from .ranges import Ranges


class Redundancy:
    """Ask about the tests in program order."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._ranges = Ranges()
        self._values: dict[Node, int] = {}
        self._writes: dict[Node, int] = {}
        self._tested: set[Hashable] = set()

    def is_needed(self, test: Test, waits: bool) -> bool:
        if not self._values:
            self._number_values()
        if not test.comparison and self._ranges.truth(test.tensor) == test.want:
            return False
        key = self._values[test.tensor], self._writes[test.reader], test.want, repr(test.comparison)
        # One that waits raises in its own call, which one that does not can't do for it.
        is_repeat = (key, True) in self._tested or (key, waits) in self._tested
        self._tested.add((key, waits))
        return not is_repeat

    def _number_values(self) -> None:
        """Give one number to the nodes that compute the same thing from the same memory."""
        numbers: dict[Hashable, int] = {}
        writes = 0
        for node in self._graph.nodes:
            op: Any = node.target
            is_op = isinstance(op, torch._ops.OpOverload)
            is_pure = is_op and op.namespace in ("aten", "prims") and not op._schema.is_mutable
            key: Hashable = node
            if (
                is_pure
                and torch.Tag.nondeterministic_seeded not in op.tags
                and "empty" not in op.__name__
            ):
                arguments = torch.fx.map_arg((node.args, node.kwargs), lambda x: (self._values[x],))
                key = op, repr(arguments), writes
            self._values[node], self._writes[node] = numbers.setdefault(key, len(numbers)), writes
            is_opaque = isinstance(op, torch._ops.HigherOrderOperator)
            writes += is_opaque or (is_op and op._schema.is_mutable)
