"""A forward and a backward pass as one graph of the ATen ops that eager runs, and its rows."""

import gc
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from .._graph import ops
from .._graph.model import Model
from .._heap import trim
from .._hooks import dispatch, programs
from .._judge.judge import Verdict
from .._judge.replay import survey
from .._judge.tolerance import terms
from .._report.findings import Row
from .._whole.locator import Locator, Origin
from .._whole.state import copies
from .capture import Names, function_name

_ITEM = torch.ops.aten._local_scalar_dense.default


def trace(
    run: Callable[[], Any],
    inputs: Sequence[torch.Tensor],
    tangents: Mapping[int, torch.Tensor],
    modules: Mapping[int, str],
) -> Model:
    """`run` reads `inputs`. The model returns its outputs, and then the gradients of those."""
    given = [*inputs, *tangents.values()]
    before = copies([x.detach() for x in given])

    def both(graph: Graph) -> list[Any]:
        def label(origin: Origin, *_: Any) -> None:
            for node in itertools.takewhile(
                lambda n: "origin" not in n.meta, reversed(graph.nodes)
            ):
                node.meta["origin"] = origin

        with Locator(modules, label):
            outputs = programs.leaves(run())
            ends = {i: g for i, g in tangents.items() if outputs[i].requires_grad}
            wanted = [x for x in inputs if x.requires_grad]
            gradients: Any = ()
            if ends and wanted:
                ys, gs = [outputs[i] for i in ends], list(ends.values())
                gradients = torch.autograd.grad(ys, wanted, gs, allow_unused=True)
        # An in-place op on a list returns nothing, so its results are seen only here.
        writers = [n for n in graph.nodes if programs.schema(n) and not ops.is_tensor(n)]
        written = {read for node in writers for read in ops.written(node)}
        pairs = zip(inputs, graph.find_nodes(op="placeholder"), strict=False)
        changed = [x for x, node in pairs if node in written]
        return [x for x in (*outputs, *gradients, *changed) if torch.is_tensor(x)]

    module = dispatch.trace(both, given)
    gc.collect()  # The tracer is a cycle, which holds the values.
    trim()
    for node in module.graph.find_nodes(op="call_function", target=_ITEM):
        module.graph.erase_node(node)  # Its number is in the graph as a constant.
    origins = {node: node.meta.pop("origin", None) for node in module.graph.nodes}
    origins = {n: origin for n, origin in origins.items() if origin and n.op == "call_function"}
    for node, origin in origins.items():
        for where in origin.places[:1]:  # Two graphs are aligned in part by their lines.
            code = f"{origin.phase} {where.module} {where.code}"
            node.meta["stack_trace"] = f'File "model", line {where.lineno}, in _\n    {code}'
    model = Model(programs.around(module, before))
    named = {node.name: origin for node, origin in origins.items()}
    model.origins = {node: named[node.name] for node in model.graph.nodes if node.name in named}
    model.values = dict(zip(model.inputs, before, strict=True))
    survey(model)
    return model


def is_view(node: Node) -> bool:
    """A view has no kernel, so there is nothing to learn from exposing it."""
    return bool(ops.aliased(node)) and not ops.written(ops.producer(node))


def rows(
    model: Model, verdicts: Mapping[Node, Verdict], names: Names
) -> list[tuple[Row, list[Node]]]:
    """A row for each call and for its backward, each with its nodes in Dynamo's graph."""
    groups: dict[tuple[Any, str], list[Verdict]] = defaultdict(list)
    for node in sorted(verdicts, key=model.order.__getitem__):
        own = [model.origins[n] for n in verdicts[node].nodes if n in model.origins]
        if own and not verdicts[node].skipped:
            groups[own[-1].call, own[-1].phase].append(verdicts[node])
    forward = {call: _main(model, group) for (call, p), group in groups.items() if p == "forward"}
    found = []
    for (call, phase), group in groups.items():
        worst = max(group, key=lambda verdict: (verdict.wrong, verdict.own_error))
        main = _main(model, group)
        inside = [model.origins[n] for v in group for n in v.nodes if n in model.origins]
        # Views have no rows of their own. A backward op also reads those of the forward pass.
        origins = [o for o in dict.fromkeys(inside) if o.phase == phase and o.call != call]
        origins.append(model.origins[main])
        op = main if "backward" in ops.name(main) else forward.get(call, main)
        called = (_name(o, op, names) + "_backward" * (phase == "backward") for o in origins)
        row = Row(
            nodes=tuple(dict.fromkeys(called)),
            op=str(op.target) if "backward" in ops.name(op) else op_of(call, str(op.target)),
            places=tuple(dict.fromkeys(p for o in reversed(origins) for p in o.places)),
            error=max(verdict.error for verdict in group),
            own_error=worst.own_error,
            culprit=worst.wrong,
            detail=worst.detail,
            phase=phase,
            operands=worst.operands,
        )
        found.append((row, list(dict.fromkeys(o.outer for o in origins if o.outer))))
    return found


def op_of(call: Any, otherwise: str = "") -> str:
    """The ATen op that the user called, such as `linear`, though eager runs it as others."""
    if not isinstance(call, Node) or f".{(name := function_name(call))}." in otherwise:
        return otherwise
    if hasattr(call.target, "tags"):
        return str(call.target)
    overloads: list[str] = getattr(getattr(torch.ops.aten, name, None), "overloads", list)()
    known = next((o for o in ("default", "Tensor", *overloads) if o in overloads), None)
    return f"aten.{name}.{known}" if known else otherwise or name


def _main(model: Model, group: list[Verdict]) -> Node:
    """The op that does the most work, and of equals the last."""
    call = next(model.origins[n] for n in reversed(group[0].nodes) if n in model.origins).call
    own = [
        n for v in group for n in v.nodes if n in model.origins and model.origins[n].call == call
    ]
    working = [node for node in own if node.target is not operator.getitem] or own
    return max(reversed(working), key=lambda n: ("backward" in ops.name(n), terms(model, n)))


def _name(origin: Origin, op: Node, names: Names) -> str:
    if isinstance(origin.call, Node):
        return origin.call.meta.get("call_name", origin.call.name)
    return names.of(origin.call, ops.name(op))
