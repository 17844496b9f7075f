"""Check an exported program on a backend: the steps, in order."""

import contextlib
import dataclasses
import inspect
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from tqdm.auto import tqdm

from .. import backends
from .._child import Children
from .._errors import BackendError, InputError
from .._graph import ops
from .._graph.export import exported
from .._graph.model import Model
from .._hooks.programs import map_tensors
from .._judge.judge import Verdict
from .._judge.replay import survey
from .._judge.tolerance import Limits
from .._report.report import Report
from .._report.rows import report
from . import failure, writes
from .branches import taken_branch
from .exported import Exported
from .hooked import Hooked, has_quantized_layers
from .output_loss import with_costliest_layer
from .probe import Candidate, Probe
from .search import HIDDEN, hidden_fault
from .shipped import OUTPUTS_ONLY, Shipped

_HOOKED = "The candidate can't be exported, so a row runs from one of its submodules to the next."


class Lowering:
    def __init__(
        self, backend: backends.Backend, children: Children, limits: Limits, budget: float
    ) -> None:
        self.backend, self.children, self.limits, self.budget = backend, children, limits, budget

    def probe(
        self, reference: Any, candidate: Any, args: Any, kwargs: Any, bar: "tqdm[Any]"
    ) -> Probe:
        ours = Model(exported(reference, "reference", [(args, kwargs)]))
        ours.bind(args, kwargs)
        survey(ours)
        theirs = self._candidate(ours, reference, candidate, args, kwargs)
        return Probe(ours, theirs, self.limits, self.budget, bar)

    def report(self, probe: Probe, name: str) -> Report:
        theirs = probe.candidate
        try:
            verdicts = self._verdicts(probe)
        except BackendError as error:
            if not isinstance(theirs, Exported):
                raise
            probe.bar.set_description("searching for the ops that the backend fails on")
            verdict = failure.narrow(theirs, error)
            reasons = dict.fromkeys(theirs.model.graph.nodes, "the backend failed on other ops")
            found = report(theirs.model, name, {verdict.nodes[-1]: verdict}, reasons, [])
            return dataclasses.replace(found, output_error=math.inf)
        if isinstance(theirs, Exported):
            self._look_inside_branches(theirs, verdicts)
            probe.notes += theirs.departures
        elif isinstance(theirs, Hooked):
            probe.notes.append(_HOOKED)
        if fix := getattr(self.backend, "drops_first_values", ""):
            writes.explain_first_values(probe.reference, verdicts, fix)
        found = report(probe.reference, name, verdicts, probe.reasons, probe.notes)
        found = with_costliest_layer(probe, verdicts, writes.judged(probe, self.backend, found))
        return self._located(probe, theirs, found) if isinstance(theirs, Shipped) else found

    def _located(self, probe: Probe, file: Shipped, found: Report) -> Report:
        """If a lowering of our own is wrong in the same way as the file, that shows the op."""
        own = Exported(probe.reference, probe.reference, self.backend, self.children)
        if found.culprits and not probe.judge.quantized and file.is_like(own, found.output_error):
            again = Probe(probe.reference, own, self.limits, self.budget, probe.bar)
            again.notes.append(f"The rows are of a new lowering that gives {file.path}'s outputs.")
            if (located := self.report(again, found.backend)).culprits:
                return located
        return dataclasses.replace(found, unchecked=(OUTPUTS_ONLY.format(file.path),))

    def _verdicts(self, probe: Probe) -> dict[Node, Verdict]:
        if isinstance(probe.candidate, Shipped):
            return probe.judge(probe.candidate.run(probe.outputs), probe.outputs)
        probe.bar.set_description("lowering with values exposed")
        # Outputs mean nothing without the random numbers behind them.
        with contextlib.nullcontext() if probe.random else probe.candidate.untouched() as untouched:
            verdicts = probe.examine_all()
            if any(verdict.wrong for verdict in verdicts.values()):
                return verdicts
            probe.bar.set_description("lowering untouched")
            seen = untouched and untouched()
            probe.bar.update()
        if hidden := hidden_fault(probe, verdicts, seen):
            covered = {node for verdict in hidden.values() for node in verdict.nodes}
            verdicts = {n: v for n, v in verdicts.items() if n not in covered} | hidden
            probe.notes.insert(0, HIDDEN)
        return verdicts

    def _candidate(
        self, reference: Model, source: Any, given: Any, args: Any, kwargs: Any
    ) -> Candidate:
        model = reference
        if isinstance(given, Path):
            return Shipped(reference, given, self.children, _argument_names(source))
        if has_quantized_layers(given):
            if not isinstance(self.backend, backends.Eager):
                raise InputError(
                    "the candidate has quantized layers of torch.ao, which can't be exported and"
                    ' run only on PyTorch\'s own kernels. Pass backend="eager"'
                )
            return Hooked(reference, given, args, kwargs)
        if given is not None:
            inputs = _converted(given, reference, (args, kwargs))
            model = Model(exported(given, "candidate", [inputs]))
            model.bind(args, kwargs, cast=True)
        here = isinstance(self.backend, backends.Inductor)
        return Exported(reference, model, self.backend, self.children, here=here)

    def _look_inside_branches(self, candidate: Exported, verdicts: Mapping[Node, Verdict]) -> None:
        for node, verdict in verdicts.items():
            ours, theirs = ops.producer(node), ops.producer(candidate.pairs[node])
            if verdict.wrong and ops.name(ours) == ops.name(theirs) == "cond":
                # A branch that can't stand alone leaves the blame with the `cond`.
                with contextlib.suppress(InputError, BackendError):
                    body, args, other = taken_branch(
                        candidate.reference, ours, candidate.model, theirs
                    )
                    inner = self.report(
                        self.probe(body, other, args, {}, tqdm(disable=True, total=0)), ""
                    )
                    verdict.inside = next(iter(inner.culprits), None)


def _argument_names(model: Any) -> list[str]:
    """None for a program, whose placeholders have the order in which it was exported."""
    is_program = isinstance(model, ExportedProgram)
    return (
        [] if is_program else list(inspect.signature(getattr(model, "forward", model)).parameters)
    )


def _converted(model: object, reference: Model, given: Any) -> Any:
    """The inputs for a module that is the reference in another precision, as after `.half()`."""
    if not isinstance(model, torch.nn.Module):
        return given
    ours, theirs = (
        {weight.dtype for weight in module.parameters() if weight.is_floating_point()}
        for module in (reference.program, model)
    )
    if len(theirs) != 1 or not ours or theirs <= ours:
        return given
    return map_tensors(lambda x: x.to(*theirs) if x.dtype in ours else x, given)
