"""What a model writes to its buffers and inputs is a result too, though no op need be wrong."""

import copy
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.fx import Node

from .._graph import ops
from .._graph.model import Model
from .._judge.distance import difference, distance, finite, norm, numbers
from .._judge.judge import Verdict
from .._judge.replay import replay
from .._report.findings import Row
from .._report.report import Report
from .._source import place
from .._whole.state import copies
from ..backends import Eager
from .exported import Exported
from .hooked import Hooked
from .probe import Probe

#: A buffer's name, or an input's position.
Key = str | int
_FLOAT, _QUANTIZED = 1e-4, 0.25
"""The error that is allowed in any case, as a share of what the write changes."""


def judged(probe: Probe, backend: object, report: Report) -> Report:
    """The report, with a culprit for each write that the candidate or the backend loses."""
    theirs, unchecked = probe.candidate, report.unchecked
    model = theirs.model if isinstance(theirs, Exported) else probe.reference
    lost: list[Row] = []
    # A written value may inherit the error of any op, which has been judged already.
    inherited = max((row.error for row in report.rows if row.error < math.inf), default=0)
    allowed = _QUANTIZED if probe.judge.quantized else max(3 * inherited, _FLOAT)
    if probe.judge.quantized and (report.output_error or 0) > _QUANTIZED:
        allowed = math.inf  # That is put down to a layer.
    if model is not probe.reference and not report.culprits:
        lost += _lost_by_candidate(probe.reference, model, allowed)
    if isinstance(theirs, Hooked) and _writers(model):
        ours, after = _writers(model), theirs.after_a_call()
        lost += _differences(
            model, after, dict.fromkeys(after), allowed, ours.keys() & after.keys()
        )
    if why := getattr(backend, "drops_writes", ""):
        lost += _lost_by_backend(model, why)
    elif isinstance(theirs, Exported) and not isinstance(backend, Eager) and _writers(model):
        unchecked += ("Whether the backend keeps the values that it writes, for the next call.",)
    by_node, rows = {row.nodes[0]: row for row in lost}, []
    for row in report.rows:
        own = [name for name in row.nodes if name in by_node and not row.culprit]
        rows.append(by_node.pop(own[0]) if own else row)
    error = max([report.output_error or 0, *(row.error for row in lost)]) or report.output_error
    return replace(report, rows=(*rows, *by_node.values()), output_error=error, unchecked=unchecked)


def _slots(model: Model) -> dict[Key, Node]:
    named = {s.target: node for node, s in model.specs.items() if s.target and ops.is_tensor(node)}
    return {**named, **{at: node for at, node in enumerate(model.inputs) if ops.is_tensor(node)}}


def _writers(model: Model) -> dict[Key, Node]:
    """The last write to each, or in a functional graph, its new value."""
    keys = {node: key for key, node in _slots(model).items()}
    found = {
        keys[base]: node
        for node, written in model.memory.writes.items()
        for base in map(model.memory.base.get, written)
        if base in keys
    }
    return found | {keys[slot]: node for slot, node in model.written_back().items()}


@torch.no_grad()
def _after_a_call(model: Model) -> dict[Key, torch.Tensor]:
    slots = _slots(model)
    state = {key: copies(model.values[slots[key]]) for key in _writers(model)}
    values = model.values | {slots[key]: value for key, value in state.items()}
    new = model.written_back(model.module(*(values[n] for n in model.specs))) if state else {}
    return {key: new.get(slots[key], value) for key, value in state.items()}


def _label(model: Model, key: Key) -> str:
    return (
        f"the buffer `{key}`" if isinstance(key, str) else f"the input `{model.inputs[key].name}`"
    )


def _row(node: Node, error: float, detail: str) -> Row:
    where = tuple(filter(str, [place(node)]))
    return Row((node.name,), str(node.target), where, error, error, True, detail)


def _lost_by_candidate(reference: Model, candidate: Model, allowed: float) -> Iterator[Row]:
    ours, theirs, slots = _writers(reference), _writers(candidate), _slots(reference)
    after = {key: candidate.values[node] for key, node in _slots(candidate).items()}
    keys = {key for key in (*ours, *theirs) if key in slots}
    if not theirs.keys() <= slots.keys():  # Its buffers have other names.
        keys &= after.keys()
    if any(map(ops.is_random, reference.graph.nodes)):
        keys -= ours.keys() & theirs.keys()
    return _differences(reference, after | _after_a_call(candidate), theirs, allowed, keys)


def _differences(
    reference: Model,
    after: Mapping[Key, torch.Tensor],
    theirs: Mapping[Key, Any],
    allowed: float,
    keys: Collection[Key],
) -> Iterator[Row]:
    """A row for each buffer or input that the candidate leaves otherwise than the reference."""
    ours, slots, wanted = _writers(reference), _slots(reference), _after_a_call(reference)
    for key in (key for key in slots if key in keys):
        before = reference.values[slots[key]]
        want, have = wanted.get(key, before), after.get(key, before)
        both = key in ours and key in theirs
        if _is_far(have, want, before, allowed if both else 0):
            what = _label(reference, key)
            detail = f"the candidate leaves other values in {what}"
            if key not in theirs:
                detail = f"the candidate does not make this write to {what}"
            elif key not in ours:
                detail = f"the candidate writes to {what}, and the reference does not"
            yield _row(ours.get(key) or theirs[key], distance(have, want), detail)


def _is_far(have: torch.Tensor, want: torch.Tensor, before: torch.Tensor, allowed: float) -> bool:
    if have.shape != want.shape or have.is_floating_point() != want.is_floating_point():
        return False  # It is kept in another form, as a quantized cache is.
    eps = torch.finfo(have.dtype).eps if have.is_floating_point() else 0
    b, w = numbers(before), numbers(want)
    rounding = finite(w).abs() * eps * (4 if allowed else have.dtype != want.dtype)
    gap = (difference(numbers(have, w), w) - rounding).clamp_(min=0)
    return norm(gap) > allowed * norm(finite(difference(w, b)))


def _lost_by_backend(model: Model, why: str) -> Iterator[Row]:
    """For a backend that keeps no write. One whose new value is returned has not been lost."""
    after, slots = _after_a_call(model), _slots(model)
    sources = (
        n.all_input_nodes[0] if ops.name(n) == "clone" else n
        for n in model.outputs
        if isinstance(n, Node)
    )
    returned = {model.memory.base[node] for node in sources}
    for key, node in _writers(model).items():
        is_kept = isinstance(key, int) and (slots[key] in returned or node in model.outputs)
        if not is_kept and (error := distance(model.values[slots[key]], after[key])):
            yield _row(node, error, f"this write to {_label(model, key)} is lost: {why}")


def explain_first_values(model: Model, verdicts: Mapping[Node, Verdict], fix: str) -> bool:
    """For a backend that stores no value for a buffer that is written. Is that a cause here?"""
    is_cause = False
    slots = _slots(model)
    names = {slots[key]: key for key in _writers(model) if isinstance(key, str)}
    names = {
        node: name for node, name in names.items() if model.specs[node].kind == InputKind.BUFFER
    }
    for node, verdict in verdicts.items():
        lost = [n for n in verdict.reads if verdict.wrong and n in names and model.value(n).any()]
        if not (lost and verdict.operands):
            continue
        reads = {
            n: verdict.operands.inputs[n.name] for n in verdict.reads if n.op == "call_function"
        }
        blank = copy.copy(model)
        zeros = {names[read]: torch.zeros_like(model.value(read)).clone for read in lost}
        blank.readers = {**model.readers, **zeros}
        _, from_zeros, _ = next(replay(blank, [node], reads))
        if distance(verdict.operands.actual, from_zeros) < min(verdict.own_error / 4, 0.1):
            which = " and ".join(f"`{names[read]}`" for read in lost)
            advice = fix.format(names=[read.name for read in names])
            verdict.detail = f"{which} starts as zeros, and not with its value: {advice}"
            is_cause = True
    return is_cause
