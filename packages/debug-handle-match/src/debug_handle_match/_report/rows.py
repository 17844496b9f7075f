"""Turn verdicts on values into a report on ops."""

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch.fx import Node

from .._graph import cut, ops
from .._graph.model import Model
from .._judge.distance import difference, finite, numbers
from .._judge.judge import Verdict
from .._judge.tolerance import terms
from .._source import place
from . import script
from .findings import Row, Unmatched
from .report import Report


def report(
    model: Model,
    backend: str,
    verdicts: Mapping[Node, Verdict],
    reasons: Mapping[Node, str],
    notes: list[str],
    strays: tuple[Unmatched, ...] = (),
) -> Report:
    """`reasons` says why a node has no verdict. `strays` are the runtime's unpaired values."""
    groups, unmatched = defaultdict(list), []
    blamed: dict[Node, Node] = {}
    for node in sorted(verdicts, key=model.order.__getitem__):
        verdict = verdicts[node]
        if verdict.skipped:
            unmatched.append(Unmatched(_names(model, verdict.nodes), verdict.skipped))
        else:
            # The results of one op share a row, and so do the copies of one dequantize.
            owner = node.all_input_nodes[0] if ops.dequantizes(node) else ops.producer(node)
            if verdict.wrong:  # Wrong values that share a hidden op are likely one fault.
                owner = next((blamed[n] for n in verdict.nodes if n in blamed), owner)
                blamed |= dict.fromkeys(verdict.nodes, owner)
            groups[owner].append(verdict)
    rows = [_row(model, group) for group in groups.values()]
    if unmatched:
        notes = [*notes, f"{len(unmatched)} of the runtime's values could not be checked."]
    accounted = {name for row in rows for name in row.nodes} | {n.name for n in model.casts}
    accounted |= {name for entry in unmatched for name in entry.nodes}
    for node in model.graph.nodes:
        if node.op == "call_function" and ops.is_tensor(node) and node.name not in accounted:
            reason = reasons.get(node, "no value of the runtime depends on it")
            unmatched.append(Unmatched((node.name,), reason))
    ends = [verdicts[n].error for n in (*model.outputs, *model.state_updates()) if n in verdicts]
    wrong = (v for group in groups.values() for v in group if v.operands)
    return Report(
        backend,
        tuple(rows),
        (*unmatched, *strays),
        tuple(notes),
        max(ends, default=None),
        script=next((_script(model, verdict) for verdict in wrong), None),
    )


def _script(model: Model, verdict: Verdict) -> script.Script | None:
    operands = verdict.operands
    module, reads = cut.excerpt(model.module, verdict.nodes)
    if operands is None or any(read.name not in operands.inputs for read in reads):
        return None
    source = script.Source(module)
    values = zip(source.names, (operands.inputs[read.name] for read in reads), strict=True)
    atol = 0.0
    if ops.alike(operands.actual, operands.expected):
        want = numbers(operands.expected)
        atol = finite(difference(numbers(operands.actual, want), want)).max().item() / 2
    title = script.title(_row(model, [verdict]))
    return script.recorded(title, source, script.Inputs(dict(values)), operands.actual, atol)


def _row(model: Model, verdicts: list[Verdict]) -> Row:
    nodes = {node for verdict in verdicts for node in verdict.nodes}
    nodes |= {
        user
        for node in nodes
        for user in node.users
        if user.target is operator.getitem and not user.users  # results that the model drops
    }
    ordered = sorted(nodes, key=model.order.__getitem__)
    calls = [node for node in ordered if node.target is not operator.getitem]
    calls = [node for node in calls if _does_work(model, node)] or calls
    # A region goes by the op that does the most work, and of equals by the last.
    main = max(reversed(calls), key=lambda node: terms(model, node), default=ordered[-1])
    worst = max(verdicts, key=lambda verdict: (verdict.wrong, verdict.own_error))
    places = dict.fromkeys(place(node) for node in (main, *calls))
    row = Row(
        nodes=_names(model, ordered),
        op=str(main.target) if hasattr(main.target, "tags") else ops.name(main),
        places=tuple(where for where in places if str(where)),
        error=max(verdict.error for verdict in verdicts),
        own_error=max(verdict.own_error for verdict in verdicts),
        culprit=worst.wrong,
        detail=worst.detail,
        phase="backward" if main in model.backward else "forward",
        shape=_shape(model.layouts.get(worst.nodes[-1])),
        operands=worst.operands,
    )
    if inner := worst.inside:
        places = dict.fromkeys(inner.places + row.places)
        detail = f"in the branch taken, {', '.join(inner.nodes)} is wrong: {inner.detail}"
        row = dataclasses.replace(row, op=inner.op, places=tuple(places), detail=detail)
    return row


def _shape(like: torch.Tensor | None) -> str:
    return "" if like is None else f"{like.dtype}{list(like.shape)}".removeprefix("torch.")


def _names(model: Model, nodes: list[Node]) -> tuple[str, ...]:
    """Arithmetic on sizes is left out, unless there is nothing else."""
    shown = [node for node in nodes if _does_work(model, node)] or nodes
    return tuple(
        dict.fromkeys(name for n in shown for name in (n.name, model.aliases.get(n, n.name)))
    )


def _does_work(model: Model, node: Node) -> bool:
    tensors = ops.is_tensor(node) or isinstance(node.meta.get("val"), tuple | list)
    return (tensors or node in model.memory.writes) and node not in model.casts
