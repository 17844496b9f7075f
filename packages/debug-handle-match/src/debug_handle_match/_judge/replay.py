"""Run parts of the reference, on its own values or on the runtime's."""

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node, map_arg

from .._errors import InputError, summary
from .._graph import ops
from .._graph.model import Model
from .._heap import Trimmer
from . import indices

#: Given an op, one of its inputs and that input's value, returns the value to use instead.
Jitter = Callable[[Node, Node, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Failure:
    """Stands for the value of an op that raised, and of all that follow from it."""

    reason: str


def region(model: Model, target: Node, known: Container[Node]) -> tuple[list[Node], list[Node]]:
    """The nodes that compute `target` from `known` ones and placeholders, and those they read."""
    inside, edge, todo = {target}, set(), [target]
    while todo:
        for node in model.memory.needs(todo.pop()):
            if node in known or node.op != "call_function":
                edge.add(node)
            elif node not in inside:
                inside.add(node)
                todo.append(node)
    return sorted(inside, key=model.order.__getitem__), sorted(edge, key=model.order.__getitem__)


def plan(model: Model, targets: Collection[Node], known: Container[Node]) -> dict[Node, bool]:
    """Each node that a replay of `targets` visits, and whether it runs or is taken as known."""
    runs, todo = dict.fromkeys(targets, True), list(targets)
    while todo:
        for node in model.memory.needs(todo.pop()):
            if node not in runs:
                runs[node] = node not in known or node in model.memory.tangled
                if runs[node]:
                    todo.append(node)
    return runs


def replay(
    model: Model,
    targets: Collection[Node],
    known: Mapping[Node, Any],
    jitter: Jitter | None = None,
) -> Iterator[tuple[Node, Any, Any]]:
    """Yield each target, its value, and what it indexes if it holds indices.

    Wherever a value is `known`, later ops read that one instead of their own. A yielded value is
    good only until the next is asked for. Nothing is kept past its last use.
    """
    runs, targets = plan(model, targets, known), set(targets)
    indexed = {node: source for node in targets if (source := indices.source(node))}
    reads = {
        node: node.all_input_nodes + ([indexed[node]] if node in indexed else []) if run else []
        for node, run in runs.items()
    }
    uses = Counter(read for group in reads.values() for read in group)
    values: dict[Node, Any] = {}
    trimmer = Trimmer()
    for node in _schedule(model, runs):
        value = _run(model, node, values, jitter) if runs[node] else None
        if isinstance(value, torch.Tensor) and node not in model.layouts:
            model.layouts[node] = torch.empty_like(value, device="meta")
        if node.op != "placeholder" and node in model.layouts and runs[node]:
            trimmer.add(model.layouts[node].nbytes)
        if node in targets:
            yield node, value, values[indexed[node]] if node in indexed else None
        if node in known and uses[node] + (node in model.memory.tangled):
            value = _adopt(model, node, value, known[node])
        values[node] = value
        uses.subtract(reads[node])
        for read in (*reads[node], node):
            if not uses[read]:
                values.pop(read, None)


def _schedule(model: Model, nodes: Collection[Node]) -> list[Node]:
    """Execution order, with each placeholder put off until it is needed."""

    def turn(node: Node) -> float:
        readers = [model.order[n] for n in node.users if n in nodes and node.op == "placeholder"]
        return min(readers) - 0.5 if readers else model.order[node]

    return sorted(nodes, key=turn)


def survey(model: Model) -> None:
    """Run the whole model once, to learn its layouts and that it can run on its inputs."""
    nodes = [node for node in model.graph.nodes if node.op != "output"]
    for _, value, _ in replay(model, nodes, {}):
        if isinstance(value, Failure):
            raise InputError(f"the reference fails on these inputs: {value.reason}")


@torch.no_grad()
def _run(model: Model, node: Node, values: dict[Node, Any], jitter: Jitter | None) -> Any:
    memory = model.memory
    if node.op == "placeholder":
        return model.value(node).clone() if node in memory.tangled else model.value(node)
    if node.op == "get_attr":
        return ops.attribute(model.module, node)
    inputs = {read: values[read] for read in node.all_input_nodes}
    for read, value in inputs.items():
        if isinstance(value, Failure):
            return value
        if not isinstance(value, torch.Tensor):
            continue
        shares = read in memory.tangled and memory.base[read] is memory.base[node]
        written = read in memory.writes.get(node, ())
        if written and read not in memory.tangled:
            inputs[read] = value = value.clone()
        if jitter and (written or not shares):
            shaken = jitter(node, read, value)
            inputs[read] = value.copy_(shaken) if written else shaken
    try:
        args, kwargs = map_arg((node.args, node.kwargs), inputs.__getitem__)
        return node.target(*args, **kwargs)  # type: ignore[operator]
    except Exception as error:
        return Failure(f"{node.name} raised {summary(error)}")


def _adopt(model: Model, node: Node, ours: Any, theirs: Any) -> Any:
    """The runtime's value, with the dtype, device and strides that the graph was traced for."""
    if not isinstance(theirs, torch.Tensor) or node not in model.layouts:
        return ours
    like, device = model.layouts[node], node.meta["val"].device
    if node in model.memory.tangled and isinstance(ours, torch.Tensor):
        # A view shows the memory of its base, which has been adopted already.
        owns = model.memory.base[node] is node or node in model.memory.writes
        return ours.copy_(theirs) if owns and ours.shape == theirs.shape else ours
    if theirs.shape != like.shape or theirs.stride() == like.stride():
        return theirs.to(device, like.dtype)
    return torch.empty_like(like, device=device).copy_(theirs)
