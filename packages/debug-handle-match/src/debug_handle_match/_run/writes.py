"""What a model writes to its buffers and inputs is a result too, though no op need be wrong."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace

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
from .probe import Probe

#: A buffer's name, or an input's position.
Key = str | int
_GROSS = 0.25
"""As a share of what the write changes. Smaller errors are those of ops, which are judged."""


def judged(probe: Probe, backend: object, report: Report) -> Report:
    """The report, with a culprit for each write that the candidate or the backend loses."""
    theirs, unchecked = probe.candidate, report.unchecked
    model = theirs.model if isinstance(theirs, Exported) else probe.reference
    lost: list[Row] = []
    if model is not probe.reference and not report.culprits:
        lost += _lost_by_candidate(probe.reference, model, bool(probe.judge.quantized))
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


def _lost_by_candidate(reference: Model, candidate: Model, is_quantized: bool) -> Iterator[Row]:
    """A row for each buffer or input that the candidate leaves otherwise than the reference."""
    ours, theirs = _writers(reference), _writers(candidate)
    slots, other_slots = _slots(reference), _slots(candidate)
    may_differ = is_quantized or any(map(ops.is_random, reference.graph.nodes))
    wanted, got = _after_a_call(reference), _after_a_call(candidate)
    is_renamed = not theirs.keys() <= slots.keys()
    for key in dict.fromkeys([*ours, *theirs]):
        is_unknown = key not in slots or (is_renamed and key not in other_slots)
        if is_unknown or (may_differ and key in ours and key in theirs):
            continue
        before = reference.values[slots[key]]
        unchanged = candidate.values[other_slots[key]] if key in other_slots else before
        want, have = wanted.get(key, before), got.get(key, unchanged)
        if _is_far(have, want, before, may_round=key in ours and key in theirs):
            what = _label(reference, key)
            detail = f"the candidate leaves other values in {what}"
            if key not in theirs:
                detail = f"the candidate does not make this write to {what}"
            elif key not in ours:
                detail = f"the candidate writes to {what}, and the reference does not"
            yield _row(ours.get(key) or theirs[key], distance(have, want), detail)


def _is_far(have: torch.Tensor, want: torch.Tensor, before: torch.Tensor, may_round: bool) -> bool:
    if have.shape != want.shape or have.is_floating_point() != want.is_floating_point():
        return False  # It is kept in another form, as a quantized cache is.
    eps = torch.finfo(have.dtype).eps if have.is_floating_point() else 0
    b, w = numbers(before), numbers(want)
    rounding = finite(w).abs() * eps * (4 if may_round else have.dtype != want.dtype)
    gap = (difference(numbers(have, w), w) - rounding).clamp_(min=0)
    return norm(gap) > _GROSS * norm(finite(difference(w, b)))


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


def explain_first_values(model: Model, verdicts: Mapping[Node, Verdict], fix: str) -> None:
    """For a backend that stores no value for a buffer that is written."""
    slots = _slots(model)
    names = {slots[key]: key for key in _writers(model) if isinstance(key, str)}
    names = {
        node: name for node, name in names.items() if model.specs[node].kind == InputKind.BUFFER
    }
    for node, verdict in verdicts.items():
        lost = [read for read in verdict.reads if read in names and model.values[read].any()]
        if not (verdict.wrong and lost and verdict.operands):
            continue
        reads = {
            n: verdict.operands.inputs[n.name] for n in verdict.reads if n.op == "call_function"
        }
        blank = copy.copy(model)
        blank.values = model.values | {read: torch.zeros_like(model.values[read]) for read in lost}
        _, from_zeros, _ = next(replay(blank, [node], reads))
        if distance(verdict.operands.actual, from_zeros) < min(verdict.own_error / 4, 0.1):
            which = " and ".join(f"`{names[read]}`" for read in lost)
            advice = fix.format(names=[read.name for read in names])
            verdict.detail = f"{which} starts as zeros, and not with its value: {advice}"
