"""What an exported graph leaves out: the module that it came from, its gradients, and a script."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from tqdm.auto import tqdm

from .. import backends
from .._compiled import case
from .._compiled.capture import GraphCall, interpret
from .._compiled.case import Bench
from .._compiled.check import Check
from .._errors import summary
from .._graph import cut
from .._hooks.programs import flat_inputs, nest
from .._report import script
from .._report.findings import Row
from .._report.report import Report
from .._whole import diverge
from .._whole.program import NO_GRADIENTS, Call, Modes, Program
from .._whole.state import copies
from .._whole.yardstick import Yardstick
from . import gradients
from .exported import Exported
from .lowered import Lowering
from .probe import Probe


@dataclass
class Beyond:
    lowering: Lowering
    #: How to compile, if the backend is Inductor.
    bench: Bench | None
    bar: "tqdm[Any]"
    reference: Any
    candidate: Any
    call: Call
    backward: bool | None

    def report(self, name: str) -> Report:
        is_module = not isinstance(self.reference, ExportedProgram)
        function = self.reference if is_module else None
        program = Program(function, [self.call], self.backward)
        with program.restored():
            probe = self.lowering.probe(self.reference, self.candidate, *self.call, self.bar)
        with program.restored():
            report = self.lowering.report(probe, name)
            if is_module and (row := self._changed_by_export(probe, program)):
                error = max(row.error, report.output_error or 0)
                report = dataclasses.replace(report, rows=(row, *report.rows), output_error=error)
            if self.bench and report.culprits and self.candidate is None:
                report = self._with_stages(probe, report, self.bench)
            return self._with_gradients(probe, report, bool(program.backward))

    def _changed_by_export(self, probe: Probe, program: Program) -> Row | None:
        """Tracing may take another branch than the module does."""
        model = probe.reference

        @contextlib.contextmanager
        def exported(_: Any) -> Iterator[Any]:
            def run(*_: Any, **__: Any) -> Any:
                with torch.no_grad():
                    return model.returned(interpret(model.module, model.values_in_order()))

            yield run

        with program.outputs_only():
            yardstick = Yardstick(program, self.lowering.limits, repeat=False)
            outcome = yardstick.judge(program.run(exported))
            return diverge.culprit(program, exported, outcome, "export") if outcome.misses else None

    def _with_stages(self, probe: Probe, report: Report, bench: Bench) -> Report:
        model, rows, written = probe.reference, list(report.rows), None
        call = GraphCall(model.module, Modes(False, ()), True, model.values_in_order())
        for index, row in enumerate(rows):
            nodes = [node for node in cut.calls(model.graph) if node.name in row.nodes]
            if row.culprit and (
                found := case.test(bench, call, nodes, backward=False, strict=True)
            ):
                stage = bench.stage(found.yardstick, found.fault)
                rows[index] = row = dataclasses.replace(row, stage=stage)
                written = written or found.case.script(bench, found.fault, script.title(row))
        return dataclasses.replace(report, rows=tuple(rows), script=written or report.script)

    def _with_gradients(self, probe: Probe, report: Report, wanted: bool) -> Report:
        def without(reason: str) -> Report:
            return dataclasses.replace(report, unchecked=(*report.unchecked, reason))

        theirs = probe.candidate
        if probe.reference.backward:  # A joint program has computed its own.
            return report
        if not isinstance(self.lowering.backend, backends.Eager | backends.Inductor):
            return without("Gradients, which this backend does not compute.")
        if not wanted:
            return without(NO_GRADIENTS)
        if not isinstance(theirs, Exported) or probe.judge.quantized:
            return without("Gradients, since the candidate is quantized.")
        if report.culprits:
            return without("Gradients, since the forward pass is wrong.")
        self.bar.set_description("checking gradients")
        try:
            return self._gradients(theirs, report)
        except Exception as error:
            return without(f"Gradients, since they raise {summary(error)}")

    def _gradients(self, theirs: Exported, report: Report) -> Report:
        lowering, rows = self.lowering, []
        given = zip(theirs.model.inputs, flat_inputs(theirs.model.program, *self.call), strict=True)
        cast = [_like(theirs.model.values[node], original) for node, original in given]
        call = nest(theirs.model.program, cast)
        if self.candidate is not None or not self.bench:
            sides = self.reference, self.candidate, (self.call, call)
            rows = gradients.rows(*sides, lowering.limits, lowering.budget, self.bar)
        if self.bench and not any(row.culprit for row in rows):
            function = gradients.as_function(
                self.reference if self.candidate is None else self.candidate
            )
            bar = lambda: contextlib.nullcontext(self.bar)  # noqa: E731
            real = Check.apart(function, [call], True, self.bench, lowering.budget, bar, "")
            rows = [row for row in real.rows if row.culprit or row.phase == "backward"]
            report = dataclasses.replace(report, script=real.script, unchecked=real.unchecked)
        error = max([report.output_error or 0, *(row.error for row in rows if row.culprit)])
        return dataclasses.replace(report, rows=(*report.rows, *rows), output_error=error)


def _like(value: Any, original: Any) -> Any:
    """The candidate's input, in its own dtype, with the `requires_grad` that the user gave it."""
    return copies(value).requires_grad_(original.requires_grad) if torch.is_tensor(value) else value
