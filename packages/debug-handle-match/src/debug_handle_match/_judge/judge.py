"""Decide, for each value that the runtime showed, whether its own ops computed it rightly."""

import math
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from .._graph import ops
from .._graph.model import Model
from .._report.findings import Operands, Row
from .._whole.state import copies
from . import indices
from .distance import decibels, difference, distance, finite, numbers, relative, worst
from .jitter import Suspect, unexplained
from .replay import Failure, region, replay
from .tolerance import Limits, Tolerance

#: The most wrong values of one run whose operands are kept.
_KEPT = 4


@dataclass
class Verdict:
    """What became of one value."""

    #: The nodes that compute it, and the known values that they start from.
    nodes: list[Node]
    reads: list[Node]
    error: float = 0.0
    own_error: float = 0.0
    wrong: bool = False
    #: The fraction of its elements that are over tolerance.
    share_wrong: float = 0.0
    detail: str = ""
    #: Why the value could not be judged, if so.
    skipped: str = ""
    #: For a `cond`, the first culprit in the branch that was taken.
    inside: Row | None = None
    operands: Operands | None = None


@dataclass
class Judge:
    model: Model
    limits: Limits
    #: The dtype that the candidate promises for each node.
    declared: Mapping[Node, torch.dtype]
    #: The nodes that the candidate computes from quantized values, where the reference does not.
    quantized: Collection[Node] = field(default_factory=set)

    def __call__(
        self, seen: Mapping[Node, Any], targets: Collection[Node], hidden: Container[Node] = ()
    ) -> dict[Node, Verdict]:
        """Judge `targets`, given what was `seen` in one run of the runtime, less the `hidden`."""
        model = self.model
        known = {n: v for n, v in seen.items() if n not in hidden and _fits(n, v)}
        drawn = {n: v for n, v in known.items() if ops.is_random(n)}
        verdicts = {node: Verdict(*region(model, node, known)) for node in targets}
        suspects = {}
        # The reference runs twice in step: on its own values, and on the runtime's.
        runs = zip(replay(model, targets, drawn), replay(model, targets, known), strict=True)
        for (node, *plain), (_, ours, indexed) in runs:
            verdict = verdicts[node]
            verdict.error = 0.0 if node in drawn else _gap(node, seen[node], *plain)
            spoiled = any(verdicts[n].error == math.inf for n in verdict.reads if n in verdicts)
            if suspect := self._measure(verdict, seen, ours, indexed, spoiled):
                suspects[node] = suspect
        for node, over in unexplained(model, suspects, known).items():
            _convict(verdicts[node], suspects[node].got, suspects[node].want, over)
        wrong = [node for node, verdict in verdicts.items() if verdict.wrong][:_KEPT]
        for node, ours, _ in replay(model, wrong, known):
            reads = [read for read in verdicts[node].reads if read.op != "get_attr"]
            inputs = {
                read.name: known[read] if read in known else model.value(read) for read in reads
            }
            verdicts[node].operands = Operands(*copies((inputs, ours, seen[node])))
        return verdicts

    def _measure(
        self, verdict: Verdict, seen: Mapping[Node, Any], ours: Any, indexed: Any, spoiled: bool
    ) -> Suspect | None:
        """`spoiled` says that an earlier fault has put a NaN or an infinity in an input."""
        node = verdict.nodes[-1]
        theirs = seen[node]
        if isinstance(ours, Failure):
            verdict.skipped = f"the reference can't run on the runtime's values: {ours.reason}"
            return None
        if problem := _mismatch(theirs, ours):
            verdict.own_error, verdict.wrong, verdict.detail = math.inf, True, problem
            return None
        if ops.is_random(node):
            verdict.detail = "random, so only its shape and dtype are checked"
            return None
        if any(map(ops.is_random, verdict.nodes)):
            verdict.skipped = "it depends on random numbers that the runtime did not show"
            return None
        exact = not _is_float(ours)
        if indexed is not None:
            theirs, ours = (indices.pick(node, indexed, value) for value in (theirs, ours))
            exact = not _is_float(indexed)
            if theirs is None:
                verdict.own_error, verdict.wrong = math.inf, True
                verdict.detail = "an index is out of range or repeated"
                return None
        want = numbers(ours)
        got = numbers(theirs, like=want)
        if spoiled:  # Kernels differ in what they make of those, and that is not the fault.
            got = got.where(got.isfinite() & want.isfinite(), want)
        gap = difference(got, want)
        if exact and isinstance(ours, torch.Tensor) and ours.dtype == torch.int64:
            gap = torch.maximum(gap, theirs.to(ours.device) != ours)  # float64 drops digits
        if not gap.any():
            return None
        verdict.own_error = relative(gap, want)
        limits = self.limits
        if node in self.quantized:
            verdict.wrong = decibels(verdict.own_error) < limits.min_sqnr
            verdict.detail = f"quantized, with an SQNR of {decibels(verdict.own_error):.1f} dB"
            return None
        if limits.rtol is not None or limits.atol is not None:
            allowed = (limits.atol or 0) + (limits.rtol or 0) * finite(want).abs()
            _convict(verdict, got, want, gap > allowed)
            return None
        involved = verdict.nodes + verdict.reads
        dtypes = {self.model.layouts[n].dtype for n in involved if n in self.model.layouts}
        dtypes |= {self.declared[n] for n in involved if n in self.declared}
        tolerance = Tolerance(self.model, verdict.nodes, dtypes, limits, exact=exact)
        if not (gap > tolerance.allowed(want)).any():
            return None
        if exact and not any(dtype.is_floating_point for dtype in dtypes):
            _convict(verdict, got, want, gap > 0)
            return None
        return Suspect(tolerance, got, want.clone(), torch.zeros_like(want))


def _convict(verdict: Verdict, got: torch.Tensor, want: torch.Tensor, over: torch.Tensor) -> None:
    if not over.any():
        return
    verdict.wrong, verdict.share_wrong = True, int(over.sum()) / over.numel()
    verdict.detail = worst(got, want, over, "picks" if indices.source(verdict.nodes[-1]) else "is")


def _gap(node: Node, theirs: Any, ours: Any, indexed: Any) -> float:
    if isinstance(ours, Failure):
        return math.nan
    if _mismatch(theirs, ours):
        return math.inf
    if indexed is not None:
        theirs, ours = (indices.pick(node, indexed, value) for value in (theirs, ours))
    return math.inf if theirs is None else distance(theirs, ours)


def _mismatch(theirs: Any, ours: Any) -> str:
    """Why the two can't be compared element by element. Nothing is ever broadcast."""
    if not isinstance(theirs, torch.Tensor | bool | int | float):
        return f"it is a {type(theirs).__name__}, not a tensor"
    theirs, ours = torch.as_tensor(theirs), torch.as_tensor(ours)
    if theirs.shape != ours.shape:
        return f"its shape is {list(theirs.shape)} instead of {list(ours.shape)}"
    if _is_float(theirs) != _is_float(ours):
        return f"its dtype is {theirs.dtype} instead of {ours.dtype}"
    return ""


def _fits(node: Node, value: Any) -> bool:
    """Whether later ops can read `value`. A shape that depends on data may differ from ours."""
    return ops.alike(value, node.meta.get("val")) and isinstance(value, torch.Tensor)


def _is_float(value: Any) -> bool:
    tensor = torch.as_tensor(value)
    return tensor.is_floating_point() or tensor.is_complex()
