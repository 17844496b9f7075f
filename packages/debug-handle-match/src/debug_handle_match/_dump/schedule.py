"""Find the instruction that runs each node of the edge graph.

The record lists only handles. A handle names an op of the source program, which may have become
many nodes in several instructions: a layer shares its handle with the quantization that follows.
"""

import math
from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

from torch.fx import Graph, Node

from .._graph import ops
from .etdump import Run

if TYPE_CHECKING:
    from .._hooks.etrecord import Record


class _Slot(NamedTuple):
    """A place for one node. A delegate lists a handle once for each of its nodes."""

    instruction: int
    position: int
    #: The operator that a kernel called. It is empty for a delegate, or if the run does not say.
    kernel: str


class Schedule:
    def __init__(self, record: "Record", graph: Graph, run: Run) -> None:
        self._slots: dict[Node, _Slot] = {}
        #: The kernels that are none of the ops which the record has for them.
        self.unknown: set[int] = set()
        free: dict[int | None, list[_Slot]] = defaultdict(list)
        for instruction, handles in sorted(record.handles.items()):
            if instruction in run.calls or instruction not in run.ran:  # Others compute sizes.
                is_delegate = instruction in record.output_counts
                kernel = "" if is_delegate else _base(run.calls.get(instruction, ""))
                for position, listed in enumerate(handles):
                    free[listed].append(_Slot(instruction, position, kernel))
        groups: dict[int | None, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            # Loading a record adds a `getitem` for each result that nothing reads.
            if node.op == "call_function" and (node.users or ops.producer(node) is node):
                groups[handle(node)].append(node)
        for number, slots in free.items():
            self._place_kernels([n for n in groups[number] if ops.producer(n) is n], slots)
        self._place_others(graph, {n: free[h] for h, group in groups.items() for n in group})
        #: The nodes of each instruction, in the order in which it runs them.
        self.nodes: dict[int, list[Node]] = defaultdict(list)
        for node in sorted(self._slots, key=self._slots.__getitem__):
            self.nodes[self._slots[node].instruction].append(node)

    def instruction(self, node: Node) -> int:
        """The instruction that runs `node`, or -1."""
        slot = self._slots.get(ops.producer(node))
        return slot.instruction if slot else -1

    def exits(self, delegate: int) -> list[Node]:
        """The tensors that a delegate must return, in order."""
        return [
            node
            for node in self.nodes[delegate]
            if ops.is_tensor(node) and any(self.instruction(u) != delegate for u in node.users)
        ]

    def _place_kernels(self, nodes: list[Node], slots: list[_Slot]) -> None:
        """Give the nodes of one handle the kernels that their names leave no doubt about."""
        names = [_base(ops.name(node)) for node in nodes]
        unknown = [slot for slot in slots if slot.kernel and slot.kernel not in names]
        self.unknown.update(slot.instruction for slot in unknown)
        if unknown:  # A pass has rewritten the op, so only its end can be trusted.
            if nodes and (len(nodes) == len(slots) == 1 or slots[-1].kernel == names[-1]):
                self._slots[nodes[-1]] = slots[-1]
            slots.clear()
        for name in set(names):
            ours = [node for node, other in zip(nodes, names, strict=True) if other == name]
            theirs = [slot for slot in slots if slot.kernel == name]
            if len(ours) == len(theirs):
                self._slots |= zip(ours, theirs, strict=True)
                slots[:] = [slot for slot in slots if slot.kernel != name]

    def _place_others(self, graph: Graph, free: dict[Node, list[_Slot]]) -> None:
        """From the end, put each node in the last place between its inputs and its users."""
        earliest: dict[Node, int] = {}
        for node in graph.nodes:
            before = (earliest[read] for read in node.all_input_nodes)
            earliest[node] = max([self.instruction(node), *before])
        latest: dict[Node, float] = {}
        for node in reversed(graph.nodes):
            limit = min((latest[user] for user in node.users), default=math.inf)
            fits = [
                slot
                for slot in free.get(node, ())
                if earliest[node] <= slot.instruction <= limit
                and slot.kernel in ("", _base(ops.name(node)))
            ]
            if fits and self.instruction(node) < 0:
                best = max(fits, key=lambda s: (s.instruction == limit, bool(s.kernel), s))
                self._slots[node] = best
                free[node].remove(best)
            latest[node] = self._slots[node].instruction if node in self._slots else limit


def handle(node: Node) -> int | None:
    return ops.producer(node).meta.get("debug_handle")


def _base(operator_name: str) -> str:
    return operator_name.rpartition("::")[2].partition(".")[0].strip("_")
