"""Find the node of the edge graph that each value in an ETDump belongs to.

A handle names an op of the source program, which may have become many edge nodes, run by several
instructions. Only the last of those instructions holds the op's result.
"""

import contextlib
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node

from .._graph import ops
from .._graph.model import Model
from .._match import Sketch, assign, sketch
from .._report.findings import Unmatched
from .etdump import Run

if TYPE_CHECKING:
    from .._hooks.etrecord import Record

_PARTIAL = "it is not known to be the result of a whole op"


class Events:
    def __init__(self, record: "Record", edge: Model, run: Run) -> None:
        self.record, self.edge, self.run = record, edge, run
        #: The edge ops of each handle, in order.
        self.ops: dict[int, list[Node]] = defaultdict(list)
        for node in edge.graph.nodes:
            is_op = node.op == "call_function" and ops.producer(node) is node
            if is_op and "debug_handle" in node.meta:
                self.ops[node.meta["debug_handle"]].append(node)
        #: The instructions that run each handle, in order.
        self.instructions: dict[int, list[int]] = defaultdict(list)
        for instruction, handles in sorted(record.handles.items()):
            computes = instruction in run.calls or instruction not in run.ran
            for handle in dict.fromkeys(handles) if computes else ():
                self.instructions[handle].append(instruction)

    def values(
        self, sketches: Callable[[Collection[Node]], Mapping[Node, Sketch]]
    ) -> tuple[dict[Node, Any], list[Unmatched]]:
        """The value of each edge node that was logged, and what belongs to no node.

        `sketches` tells what the reference computes for edge nodes. It is asked only about
        delegates whose outputs can't be told apart by shape and order.
        """
        found: dict[Node, Any] = {}
        strays, calls = [], []
        for (instruction, inner), logged in self.run.values.items():
            name = inner or self.run.calls.get(instruction, "unnamed")
            what = f"instruction {instruction} ({name})"
            if instruction in self.run.repeated:
                reason = "it ran several times, in a loop"
            elif inner is None and instruction in self.record.output_counts:
                outputs = logged[-self.record.output_counts[instruction] :]
                calls.append((what, outputs, self._exits(instruction)))
                continue
            elif results := self._place(instruction, inner, logged):
                found |= results
                continue
            else:
                reason = _PARTIAL
            strays.append(Unmatched((), reason, what))

        unclear = [exits for _, outputs, exits in calls if _in_order(exits, outputs) is None]
        known = sketches({node for exits in unclear for node in exits})
        for what, outputs, exits in calls:
            if (placed := _in_order(exits, outputs)) is None:
                ours = [known.get(node, Sketch(_kind(node), None)) for node in exits]
                told = assign([sketch(output) for output in outputs], ours)
                placed = {exits[j]: outputs[i] for i, j in told.items()}
            found |= placed
            stray = Unmatched((), _PARTIAL, f"an output of {what}")
            strays += [stray] * (len(outputs) - len(placed))

        if len(self.run.outputs) >= len(self.edge.outputs):  # Inputs that were written come first.
            ends = zip(reversed(self.edge.outputs), reversed(self.run.outputs), strict=False)
            found |= {node: value for node, value in ends if isinstance(node, Node)}
        return found, strays

    def delegate_inputs(self, node: Node) -> list[Any] | None:
        """What a delegate that surely reads `node` logged as its inputs, if there is one."""
        for user in node.users:
            instructions = self.instructions.get(user.meta.get("debug_handle", -1), [])
            whole = len(self.ops.get(user.meta.get("debug_handle", -1), ())) == 1
            if whole and len(instructions) == 1 and instructions[0] in self.record.output_counts:
                logged = self.run.values.get((instructions[0], None), [])
                if inputs := logged[: -self.record.output_counts[instructions[0]]]:
                    return inputs
        return None

    def agrees(self, instruction: int) -> bool:
        """Whether a kernel is one of the ops that the record has for it."""
        nodes = (n for handle in self.record.handles[instruction] for n in self.ops.get(handle, ()))
        return _base(self.run.calls[instruction]) in (_base(ops.name(node)) for node in nodes)

    def _place(
        self, instruction: int, inner: int | str | None, logged: list[Any]
    ) -> dict[Node, Any]:
        """The nodes whose values a kernel, or an op inside a delegate, logged."""
        if inner is None:
            handles = self.record.handles.get(instruction)
        else:
            handles = self.record.inner_handles.get(instruction, {}).get(str(inner))
        if not handles or not self._finishes(instruction, handles[-1]):
            return {}
        last = maker = self.ops[handles[-1]][-1]
        while ops.name(maker) == "view_copy":  # It shares memory, and has no instruction.
            maker = ops.producer(maker.all_input_nodes[0])
        called = self.run.calls.get(instruction, "")
        alone = len(self.ops[handles[-1]]) == len(self.instructions[handles[-1]]) == 1
        if inner is None and called and not alone and _base(called) != _base(ops.name(maker)):
            return {}
        if ops.is_tensor(last) and ops.is_tensor(maker):
            return _in_order([last], logged[-1:]) or {}
        if maker is not last or len(logged) != len(last.meta.get("val") or ()):
            return {}
        return {pick: logged[pick.args[1]] for pick in _results(last)}  # type: ignore[index]

    def _finishes(self, instruction: int, handle: int) -> bool:
        return handle in self.ops and self.instructions[handle][-1:] == [instruction]

    def _exits(self, instruction: int) -> list[Node]:
        """The results of whole ops that a delegate must return, in order."""
        inside = dict.fromkeys(reversed(self.record.handles.get(instruction, [])))
        return [
            node
            for handle in reversed(inside)
            if self._finishes(instruction, handle)
            for node in _results(self.ops[handle][-1])
            if any(user.meta.get("debug_handle") not in inside for user in node.users)
        ]


def _results(op: Node) -> list[Node]:
    picks = [user for user in op.users if user.target is operator.getitem]
    return [op] if ops.is_tensor(op) else [pick for pick in picks if ops.is_tensor(pick)]


def _kind(node: Node) -> Any:
    value = node.meta["val"]
    return tuple(size if isinstance(size, int) else None for size in value.shape), value.dtype


def _base(operator_name: str) -> str:
    return operator_name.rpartition("::")[2].partition(".")[0].strip("_")


def _in_order(nodes: list[Node], values: list[Any]) -> dict[Node, Any] | None:
    """A value for each node, if they have the nodes' shapes or only lack a last view."""
    if len(nodes) != len(values):
        return None
    found = {}
    for node, value in zip(nodes, values, strict=True):
        shape, dtype = _kind(node)
        if not isinstance(value, torch.Tensor) or value.dtype != dtype:
            return None
        if ops.name(node) == "view_copy":
            with contextlib.suppress(RuntimeError):
                value = value.reshape([-1 if size is None else size for size in shape])
        sizes = zip(shape, value.shape, strict=False)
        if len(shape) != value.dim() or any(ours not in (None, theirs) for ours, theirs in sizes):
            return None
        found[node] = value
    return found
