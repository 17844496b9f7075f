"""Compare what `torch.compile` really runs with the user's eager run, and find what is at fault."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from tqdm.auto import tqdm

from .._child import Children
from .._errors import BackendError, Crash, summary
from .._graph import cut
from .._hooks.compiler import numpy_stream
from .._report import script
from .._report.findings import Row, Unmatched
from .._report.quote import objection, quote
from .._report.report import Report
from .._run.exported import Exported
from .._run.probe import Probe
from .._run.search import HIDDEN
from .._source import place
from .._whole import diverge
from .._whole.program import NO_GRADIENTS, Program
from .._whole.yardstick import Outcome, Yardstick, listed
from . import case, joint
from .capture import Capture, GraphCall, Names, interpret
from .case import Attempt, Bench, Finding

_RANDOM = "Inductor's own random numbers: to be comparable, random ops ran on eager's kernels."
_NUMPY = "Dynamo's version of numpy.random: to be comparable, NumPy itself drew the numbers."
_UNCONFIRMED = (
    "over the op's usual tolerance, but no more than rounding explains when it runs alone"
)


class Check:
    def __init__(self, program: Program, bench: Bench, budget: float, bar: "tqdm[Any]") -> None:
        self.program, self.bench, self.budget, self.bar = program, bench, budget, bar
        self.rows: list[Row] = []
        self.unmatched: list[Unmatched] = []
        self.notes: list[str] = []
        self.unchecked: list[str] = []
        self.script: script.Script | str | None = None
        #: The rows that are over tolerance with every value exposed, and where they come from.
        self._suspects: dict[int, tuple[GraphCall, list[Node]]] = {}
        #: Those of them that were not shown to be wrong alone, as they were.
        self._unconfirmed: dict[int, Row] = {}

    @classmethod
    def apart(
        cls,
        function: Any,
        calls: list[Any],
        backward: bool | None,
        bench: Bench,
        budget: float,
        bar: Callable[[], Any],
        name: str,
    ) -> Report:
        """In a fork, if there can be one: then no effect of the user's code reaches the caller."""

        def job() -> Report:
            with bar() as shown:
                return cls(Program(function, calls, backward), bench, budget, shown).report(name)

        return Children(enabled=bench.children.forks).run(job, here=True)

    def report(self, name: str) -> Report:
        self.bar.set_description("running in eager")
        is_wanted = self.program.backward
        yardstick = Yardstick(self.program, self.bench.limits)
        yardstick.require_repeatable()
        self.unchecked += [NO_GRADIENTS] * (not is_wanted) + yardstick.unchecked
        with numpy_stream() if self.program.draws_in_numpy else contextlib.nullcontext():
            return self._against(yardstick, name)

    def _against(self, yardstick: Yardstick, name: str) -> Report:
        self.unchecked += [_NUMPY] * self.program.draws_in_numpy
        if self.program.draws:
            compiler = dataclasses.replace(self.bench.compiler, extra={"fallback_random": True})
            self.bench = dataclasses.replace(self.bench, compiler=compiler)
            self.unchecked.append(_RANDOM)
        self.bar.set_description("compiling untouched, and with values exposed")
        with self.bench.children.start(self.bench.job(self.program), here=True) as untouched:
            capture = self._capture()
            traced = self._traced(capture, yardstick)
            for call in capture.calls:
                if call.is_first:
                    self._examine(call)
            try:
                results = untouched()
                whole = Attempt(yardstick.judge(results), results)
            except BackendError as error:
                whole = Attempt.failed(error)
        self.bar.update()
        if unjudged := whole.outcome.unjudged:
            self.unchecked.append(
                f"{listed(unjudged)}, where the runs differ, as a library's bookkeeping or a number"
                " in a string may."
            )
        if not capture.calls:
            self.notes.append("Dynamo compiled no graph, so the function ran in eager.")
        self.bar.set_description("narrowing the fault")
        if traced and not whole.is_wrong:
            self.script = None
            self.unchecked.append(f"Some single ops, since under Dynamo alone {traced.detail}")
        self._confirm()
        if traced and whole.is_wrong:
            self.rows.insert(0, traced)
        # A wrong number does not explain a crash.
        elif whole.failure or (whole.is_wrong and not any(row.culprit for row in self.rows)):
            self._search(capture.calls, yardstick, whole)
        is_half = any(call.uses_half for call in capture.calls)
        return Report(
            name,
            tuple(self.rows),
            tuple(self.unmatched),
            tuple(self.notes),
            whole.outcome.error,
            yardstick.against_float64(whole.results) if is_half and whole.results else None,
            tuple(self.unchecked),
            self.script,
        )

    def _capture(self) -> Capture:
        return Capture(self.bench.compiler, self.program.modules, self.budget / 4)

    def _traced(self, capture: Capture, yardstick: Yardstick) -> Row | None:
        """The culprit, if the program is wrong after Dynamo alone."""
        try:
            outcome = yardstick.judge(self.program.run(capture))
        except Exception as error:
            self._quote(row := diverge.raised(self.program, error), None)
            return row
        if not outcome.misses:
            return None
        row = diverge.culprit(self.program, self._capture(), outcome, "dynamo")
        self._quote(row, outcome)
        return row

    def _quote(self, row: Row, outcome: Outcome | None) -> None:
        """Keep a script with the user's own source, if it is seen to fail."""
        if isinstance(self.script, script.Script):
            return
        self.script = written = quote(self.program, self.bench.compiler, row, outcome)
        if isinstance(written, script.Script):
            job = functools.partial(objection, written, self.bench.compiler)
            with self.program.restored(), contextlib.suppress(Crash):  # That is a failure too.
                self.script = self.bench.children.run(job, here=True) or written

    def _examine(self, call: GraphCall) -> None:
        """Give each call of the graph a row, from a compilation that exposes its values."""
        fresh = call.inputs()[0]
        tangents = call.tangents if self.program.backward else {}

        def run() -> Any:
            with call.modes.applied():
                inputs = (x.clone() if i in call.written else x for i, x in enumerate(fresh))
                return interpret(call.module, inputs)

        try:
            tensors = [x for x in fresh if torch.is_tensor(x)]
            model = joint.trace(run, tensors, tangents, self.program.modules)
            backend = functools.partial(_run_graph, self.bench.compiler)
            candidate = Exported(model, model, backend, self.bench.children, here=True)
            for node in filter(joint.is_view, candidate.pairs.keys() - model.outputs):
                del candidate.dtypes[node]
            probe = Probe(model, candidate, self.bench.limits, self.budget, self.bar)
            found = joint.rows(model, probe.examine_all(), Names())
        except Exception as error:
            found, reason = [], f"its graph's values can't be exposed: {summary(error)}"
            self.unchecked.append(f"Single ops of a graph, but for its results: {summary(error)}")
        else:
            reason = "no output depends on it"
        for row, nodes in found:
            if row.culprit:
                self._suspects[len(self.rows)] = call, nodes
            self.rows.append(row)
        named = {name for row, _ in found for name in row.nodes}
        left = [node for node in cut.calls(call.module.graph) if _name(node) not in named]
        self.unmatched += [Unmatched((_name(node),), reason) for node in left]

    def _confirm(self) -> None:
        """Compile each suspect alone. That gives its stage, or shows it to be only rounding."""
        tested: dict[tuple[str, str], Row] = {}
        is_strict = self.bench.limits.rtol is not None or self.bench.limits.atol is not None
        for index, (call, nodes) in self._suspects.items():
            row = self.rows[index]
            if like := tested.get((row.op, row.phase)):
                self.rows[index] = dataclasses.replace(row, stage=like.stage)
                continue
            found = case.test(
                self.bench, call, nodes, backward=row.phase == "backward", strict=True
            )
            if found and not found.fault.failure and (is_strict or not _is_as_precise(found, call)):
                stage = self.bench.stage(found.yardstick, found.fault)
                self.rows[index] = tested[row.op, row.phase] = self._backed(row, found, stage)
            elif not is_strict:
                self._unconfirmed[index] = row
                cleared = {"culprit": False, "detail": _UNCONFIRMED, "operands": None}
                self.rows[index] = dataclasses.replace(row, **cleared)  # type: ignore[arg-type]

    def _search(self, calls: list[GraphCall], yardstick: Yardstick, whole: Attempt) -> None:
        """The results are wrong, though no op is by itself."""
        if whole.failure:
            self.bench.check(whole, calls)
        found = next(self._wrong_graphs(calls, whole), None)
        if found:
            stage = self.bench.stage(found.yardstick, found.fault)
            small = case.narrow(self.bench, found, stage)
            small.case.call.label()
            row = self._backed(_region(small.case.calls, small.fault), small, stage)
            if small.case.overwrite:  # What the case shows is only the effect of our own write.
                row = dataclasses.replace(row, detail=whole.describe())
            # Only the first call of a graph has had its values exposed.
            is_hidden = small.case.call.is_first and not small.case.overwrite
            self.notes += [HIDDEN] * (is_hidden and not whole.failure)
        else:
            stage = self.bench.stage(yardstick, whole)
            for index, row in self._unconfirmed.items():  # It may be unable to stand alone.
                self.rows[index] = row = dataclasses.replace(row, stage=stage)
                if self.script is None:
                    self._quote(row, None if whole.failure else whole.outcome)
            if self._unconfirmed:
                return
            nodes = [node for c in calls if c.is_first for node in cut.calls(c.module.graph)]
            row = dataclasses.replace(_region(nodes, whole), stage=stage)
            if stage == "aot_autograd" and not whole.failure:
                row = diverge.culprit(
                    self.program, self.bench.up_to(stage).compiler, whole.outcome, stage
                )
            self.notes.append("No graph shows the fault when it is compiled alone.")
            self._quote(row, None if whole.failure else whole.outcome)
        covered = [i for i, other in enumerate(self.rows) if set(other.nodes) <= set(row.nodes)]
        self.rows.insert(max(covered, default=len(self.rows) - 1) + 1, row)
        self.rows = [other for index, other in enumerate(self.rows) if index not in covered]
        self.unmatched = [entry for entry in self.unmatched if entry.nodes[0] not in row.nodes]

    def _wrong_graphs(self, calls: list[GraphCall], whole: Attempt) -> Iterator[Finding]:
        for overwrite in (False, True):
            for call in calls:
                nodes, backward = cut.calls(call.module.graph), bool(call.tangents)
                found = case.test(self.bench, call, nodes, backward=backward, overwrite=overwrite)
                if found and found.fault.is_like(whole):
                    yield found

    def _backed(self, row: Row, found: Finding, stage: str) -> Row:
        operands = found.case.operands(found.yardstick, found.fault)
        row = dataclasses.replace(row, stage=stage, operands=operands)
        if not isinstance(self.script, script.Script):
            self.script = found.case.script(self.bench, found.fault, script.title(row))
        return row


def _is_as_precise(found: Finding, call: GraphCall) -> bool:
    """In half precision, eager's own sums may be the coarser ones."""
    errors = call.uses_half and found.yardstick.against_float64(found.fault.results)
    return bool(errors and errors[1] <= errors[0] and found.fault.outcome.error < math.inf)


def _run_graph(compiler: Any, program: ExportedProgram, inputs: list[Any]) -> Any:
    return compiler.run_graph(program.graph_module, inputs)


def _name(node: Node) -> str:
    return node.meta.get("call_name", node.name)


def _region(nodes: Any, fault: Attempt) -> Row:
    phase = fault.outcome.phase
    names = tuple(_name(node) + "_backward" * (phase == "backward") for node in nodes)
    inner = [n for node in nodes for n in cut.within(node)]
    places = tuple(
        where for where in dict.fromkeys(map(place, (*nodes[::-1], *inner))) if str(where)
    )
    error, op = fault.outcome.error, joint.op_of(nodes[-1]) if nodes else "python"
    return Row(names, op, places, error, error, True, fault.describe(), phase)
