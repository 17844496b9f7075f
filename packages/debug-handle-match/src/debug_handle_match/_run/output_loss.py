"""Every layer of a quantized model may be within `min_sqnr`, and its output far from it."""

import contextlib
import dataclasses
from collections.abc import Mapping

from torch.fx import Node

from .._errors import InputError
from .._judge.distance import decibels
from .._judge.judge import Verdict
from .._report.report import Report
from .._sensitivity.analysis import Analysis
from .._sensitivity.plan import Plan
from .._sensitivity.sources import Quantized
from .exported import Exported
from .probe import Probe


def with_costliest_layer(probe: Probe, verdicts: Mapping[Node, Verdict], report: Report) -> Report:
    quantized, least = probe.judge.quantized, probe.judge.limits.min_sqnr
    floats = _last_floats([*probe.outputs, *probe.state], verdicts, probe)
    sqnr = min((decibels(verdicts[node].error) for node in floats), default=least)
    has_bug = any(verdict.wrong and node not in quantized for node, verdict in verdicts.items())
    if not quantized or sqnr >= least or has_bug:
        return report
    rows, plan = list(report.rows), _plan(probe, sorted(floats))
    problem = f"the output has an SQNR of {sqnr:.1f} dB, under {least:g}"
    # If the same model does far better in eager, the backend is the cause, and its rows tell where.
    if plan is None or plan.sqnr > max(sqnr + 6, least):
        names = {node.name for node in quantized}
        own = [at for at, row in enumerate(rows) if names.intersection(row.nodes)]
        worst = max(own, key=lambda at: rows[at].own_error)
        detail = f"{problem}, and of all layers this has the lowest of its own"
        rows[worst] = dataclasses.replace(rows[worst], culprit=True, detail=detail)
        return dataclasses.replace(report, rows=tuple(rows))
    row_of = {name: at for at, row in reversed(list(enumerate(rows))) for name in row.nodes}
    layers = [layer for layer in plan.ranked if layer.name in row_of]
    detail = (
        f"{problem}, and this layer costs it most: {layers[0].sqnr:.1f} dB by itself, mainly from"
        f" {layers[0].cause}. To undo that, leave in float: {', '.join(layers[0].nodes)}"
    )
    # A layer that is coarse by itself and costs the output little would only distract.
    for layer in layers:
        if layer.sqnr >= least:
            rows[row_of[layer.name]] = dataclasses.replace(rows[row_of[layer.name]], culprit=False)
    worst = row_of[layers[0].name]
    rows[worst] = dataclasses.replace(rows[worst], culprit=True, detail=detail)
    return dataclasses.replace(report, rows=tuple(rows), layers=tuple(layers))


def _last_floats(ends: list[Node], verdicts: Mapping[Node, Verdict], probe: Probe) -> set[Node]:
    """A class or a token flips at any near tie, so the scores that it is chosen by stand for it."""
    seen, todo, found = set(ends), list(ends), set()
    while todo:
        if (node := todo.pop()) not in verdicts:
            continue
        if getattr(probe.judge.declared.get(node), "is_floating_point", False):
            found.add(node)
        else:
            todo += set(verdicts[node].reads) - seen
            seen.update(verdicts[node].reads)
    return found or {node for node in ends if node in verdicts}


def _plan(probe: Probe, ends: list[Node]) -> Plan | None:
    reference, candidate = probe.reference, probe.candidate
    if isinstance(candidate, Exported):
        inputs = [reference.values[node] for node in reference.inputs]
        with contextlib.suppress(InputError):
            return Analysis(reference, Quantized(candidate.model), [inputs], ends=ends).plan()
    return None
