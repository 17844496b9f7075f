"""Which of a graph's tests can't be the first to fail: those proved true, and repeats."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Graph, Node

from ..._capture.conditions import Test
from ..graphs import is_mutable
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
            key: Hashable = node
            if _is_repeatable(op):
                arguments = torch.fx.map_arg((node.args, node.kwargs), lambda x: (self._values[x],))
                key = op, repr(arguments), writes
            self._values[node], self._writes[node] = numbers.setdefault(key, len(numbers)), writes
            writes += isinstance(op, torch._ops.HigherOrderOperator) or is_mutable(op)


def _is_repeatable(op: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or op.namespace not in ("aten", "prims"):
        return False
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return not (is_mutable(op) or is_random or "empty" in op.__name__)
