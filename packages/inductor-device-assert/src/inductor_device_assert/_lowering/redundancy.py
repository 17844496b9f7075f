"""Which of a graph's tests repeat an earlier one, and so can't be the first to fail.

By now Inductor has made some ops work in place, so a node may hold different values for its
different readers. Aliases are not followed: any write is taken to change every tensor.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from .._ir.conditions import Test
from .._ir.fx import is_mutable


class Redundancy:
    """Ask about the tests in program order."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._first_equal: dict[Node, Node] = {}
        self._writes_before: dict[Node, int] = {}
        self._tested: set[Hashable] = set()

    def is_needed(self, test: Test, waits: bool) -> bool:
        if not self._first_equal:
            self._find_equal_nodes()
        key = self._value(test.tensor, test.reader), test.want, repr(test.comparison)
        # An earlier async assert cannot replace a synchronous one, which must raise in this call.
        is_repeat = (key, True) in self._tested or (key, waits) in self._tested
        self._tested.add((key, waits))
        return not is_repeat

    def _value(self, node: Node, reader: Node) -> Hashable:
        """What the reader finds in the node. Two equal nodes may differ after a write to one."""
        writes = self._writes_before[reader]
        return self._first_equal[node] if self._writes_before[node] == writes else node, writes

    def _find_equal_nodes(self) -> None:
        first: dict[Hashable, Node] = {}
        writes = 0
        for node in self._graph.nodes:
            self._writes_before[node] = writes
            key: Hashable = node
            if _is_repeatable(node.target):
                values = tuple(self._value(x, node) for x in node.all_input_nodes)
                given = torch.fx.map_arg((node.args, node.kwargs), self._first_equal.__getitem__)
                key = node.target, repr(given), values, writes
            self._first_equal[node] = first.setdefault(key, node)
            writes += may_write(node)


def may_write(node: Node) -> bool:
    op: Any = node.target
    if isinstance(op, torch._ops.OpOverloadPacket):  # A custom pass may leave the overload open.
        return any(is_mutable(getattr(op, name)) for name in op.overloads())
    return isinstance(op, torch._ops.HigherOrderOperator) or is_mutable(op)


def _is_repeatable(op: OpOverload) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or op.namespace not in ("aten", "prims"):
        return False
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return not (is_mutable(op) or is_random or "empty" in op.__name__)
