"""Find the node of the edge graph that each value in an ETDump belongs to."""

import contextlib
import operator
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node

from .._graph import ops
from .._graph.model import Model
from .._match import Sketch, assign, sketch
from .._report.findings import Unmatched
from .etdump import Run
from .schedule import Schedule, handle

if TYPE_CHECKING:
    from .._hooks.etrecord import Record

_PARTIAL = "it is not known to be the result of a whole op"


class Events:
    def __init__(self, record: "Record", edge: Model, run: Run) -> None:
        self.record, self.edge, self.run = record, edge, run
        self.schedule = Schedule(record, edge.graph, run)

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
            name = self.run.calls.get(instruction, "unnamed") if inner is None else inner
            what = f"instruction {instruction} ({name})"
            if instruction in self.run.repeated:
                reason = "it ran several times, in a loop"
            elif inner is None and instruction in self.record.output_counts:
                outputs = logged[-self.record.output_counts[instruction] :]
                calls.append((what, outputs, self.schedule.exits(instruction)))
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

        for node in self.edge.graph.nodes:  # A view shares memory, and has no instruction.
            base = node.all_input_nodes[0] if ops.name(node) == "view_copy" else None
            if base and base in found and node not in found and handle(node) == handle(base):
                found |= _in_order([node], [found[base]]) or {}
        return found, strays

    def outputs(self) -> dict[Node, Any] | None:
        """What the run returned, or None if the method can't have returned that."""
        wanted = [node for node in self.edge.outputs if node is not None]
        logged = [value for value in self.run.outputs if value is not None]
        # Inputs that were written come first.
        written = len(self.edge.program.graph_signature.user_inputs_to_mutate)
        if logged and len(logged) - len(wanted) not in (0, written):
            return None
        found = {}
        for node, value in zip(reversed(wanted), reversed(logged), strict=False):
            is_tensor = isinstance(node, Node) and ops.is_tensor(node)
            if not (
                ops.alike(node.meta["val"], value) if is_tensor else not torch.is_tensor(value)
            ):
                return None
            if isinstance(node, Node):
                found[node] = value
        return found

    def delegate_inputs(self, node: Node) -> list[Any] | None:
        """What a delegate that reads `node` logged as its inputs, if there is one."""
        for user in node.users:
            instruction = self.schedule.instruction(user)
            # A view may be outside the delegate that seems to hold it.
            if instruction in self.record.output_counts and ops.name(user) != "view_copy":
                logged = self.run.values.get((instruction, None), [])
                if inputs := logged[: -self.record.output_counts[instruction]]:
                    return inputs
        return None

    def _place(
        self, instruction: int, inner: int | str | None, logged: list[Any]
    ) -> dict[Node, Any]:
        """The nodes whose values a kernel, or an op inside a delegate, logged."""
        nodes = self.schedule.nodes.get(instruction, [])
        if inner is not None:
            handles = self.record.inner_handles.get(instruction, {}).get(str(inner), [])
            nodes = [node for node in nodes if handle(node) in handles[-1:]]
        if not nodes:
            return {}
        last = ops.producer(nodes[-1])
        if ops.is_tensor(last):
            return _in_order([last], logged[-1:]) or {}
        results = last.meta.get("val")
        if not isinstance(results, tuple | list) or len(logged) != len(results):
            return {}
        picks = (user for user in last.users if user.target is operator.getitem)
        return {pick: logged[pick.args[1]] for pick in picks if ops.is_tensor(pick)}  # type: ignore[index]


def _kind(node: Node) -> Any:
    value = node.meta["val"]
    return tuple(size if isinstance(size, int) else None for size in value.shape), value.dtype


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
