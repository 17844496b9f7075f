"""A few calls of a graph, compiled apart from the rest, exactly as their script would."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from .._child import Children
from .._errors import BackendError, blaming, kind_of
from .._graph import cut
from .._hooks.compiler import STAGES, Compiler, switches
from .._judge.tolerance import Limits
from .._report import script
from .._report.findings import Operands
from .._whole.program import Program, Results
from .._whole.yardstick import Miss, Outcome, Yardstick
from .capture import GraphCall

#: Inputs of more bytes than this are replaced by random ones, if those show the fault too.
_SMALL = 8 << 10


@dataclass(frozen=True)
class Bench:
    """How to compile and to judge."""

    compiler: Compiler
    children: Children
    limits: Limits

    def up_to(self, stage: str) -> "Bench":
        return dataclasses.replace(self, compiler=dataclasses.replace(self.compiler, stage=stage))

    def job(self, program: Program) -> "functools.partial[Results]":
        return functools.partial(_compiled, program, self.compiler)

    def attempt(self, yardstick: Yardstick, *, strict: bool = False) -> "Attempt":
        try:
            results = self.children.run(self.job(yardstick.program), here=True)
        except BackendError as error:
            return Attempt.failed(error)
        return Attempt(yardstick.judge(results, strict=strict), results)

    def check(self, fault: "Attempt", calls: list[GraphCall]) -> None:
        """Raise the failure if no op is to blame for it, as when there is no C++ compiler."""
        given = (x for call in calls for x in call.inputs()[0] if torch.is_tensor(x))
        value = torch.ones(2, device=next((x.device for x in given), None))
        trivial = Yardstick(Program(lambda x: x.neg(), [((value,), {})], False), self.limits)
        if fault.failure and self.attempt(trivial).failure:
            raise fault.failure

    def stage(self, yardstick: Yardstick, fault: "Attempt") -> str:
        """The first stage of the compiler after which `fault` shows."""
        earlier = (s for s in STAGES[:-1] if self.up_to(s).attempt(yardstick).is_like(fault))
        return next(earlier, STAGES[-1])


@dataclass
class Attempt:
    """What came of one compiled run."""

    outcome: Outcome
    results: Results
    failure: BackendError | None = None

    @classmethod
    def failed(cls, error: BackendError) -> "Attempt":
        return cls(
            Outcome(math.inf, {("output", "the run"): Miss(math.inf, str(error))}), {}, error
        )

    @property
    def is_wrong(self) -> bool:
        return bool(self.outcome.misses)

    def is_like(self, other: "Attempt") -> bool:
        """A kernel that overruns a buffer may crash in one run and be wrong in the next."""
        return self.is_wrong and kind_of(self.failure) == kind_of(other.failure)

    def describe(self) -> str:
        return str(self.failure or self.outcome.describe())


def _compiled(program: Program, compiler: Compiler) -> Results:
    with blaming("the backend failed", BackendError):
        return program.run(compiler)


class Case:
    """`overwrite` writes to the outputs afterwards, to show one that shares an input's memory."""

    def __init__(
        self, call: GraphCall, nodes: Sequence[Node], *, backward: bool, overwrite: bool = False
    ) -> None:
        self.call, self.nodes, self.backward, self.overwrite = call, nodes, backward, overwrite
        with call.modes.applied():
            module, values = cut.cut(call.module, call.inputs()[1], nodes)
        #: With the views that they read.
        self.calls = cut.with_views(call.module.graph, nodes)
        self._source = script.Source(module)
        self._inputs = {name: values[n] for name, n in zip(self._source.names, values, strict=True)}
        self._dynamic = {
            name: [dim for dim, size in enumerate(traced.shape) if isinstance(size, torch.SymInt)]
            for name, traced in zip(self._inputs, map(cut.traced_value, values), strict=True)
            if torch.is_tensor(traced)
        }
        #: Python that makes the inputs that are not given by their values.
        self._recipes: dict[str, str] = {}

    def yardstick(self, limits: Limits) -> Yardstick:
        args = tuple(self._inputs.values())
        program = Program(self._source.function(), [(args, {})], self.backward, self.call.modes)
        # Inside a graph, a value may well share the memory of the one that it comes from.
        program.overwrites, program.watches_memory = self.overwrite, False
        program.dynamic = list(map(self._dynamic.get, self._inputs))
        return Yardstick(program, limits)

    def operands(self, yardstick: Yardstick, fault: Attempt) -> Operands:
        key = fault.outcome.first
        inputs = {n: x.detach() if torch.is_tensor(x) else x for n, x in self._inputs.items()}
        return Operands(inputs, yardstick.want.get(key), fault.results.get(key))

    def script(self, bench: Bench, fault: Attempt, title: str) -> script.Script:
        """The script for a bug report. It replaces large inputs, if it can."""
        kept = self._inputs
        large = {n: x for n, x in kept.items() if script.can_draw(x) and x.nbytes > 256}
        if sum(x.nbytes for x in large.values()) > _SMALL:
            self._recipes = {n: script.draw(x, seed) for seed, (n, x) in enumerate(large.items())}
            self._inputs = kept | {
                n: script.evaluate(self._recipes[n], x) for n, x in large.items()
            }
            again = bench.attempt(self.yardstick(bench.limits))
            if again.is_like(fault):
                fault = again
            else:
                self._inputs, self._recipes = kept, {}
        return script.compiled(
            title,
            self._source,
            script.Inputs(self._inputs, self._recipes, self._dynamic),
            script.Run(
                self.call.modes,
                bench.compiler.tracing,
                bench.compiler.options,
                switches(),
                backward=self.backward,
                overwrite=self.overwrite,
                atol=fault.outcome.atol,
            ),
        )


@dataclass
class Finding:
    """A case that shows a fault."""

    case: Case
    yardstick: Yardstick
    fault: Attempt


def test(
    bench: Bench, call: GraphCall, nodes: Sequence[Node], *, strict: bool = False, **how: Any
) -> Finding | None:
    """None if the calls are right, or can't stand alone, as inside `vmap`."""
    try:
        case = Case(call, nodes, **how)
        yardstick = case.yardstick(bench.limits)
    except Exception:
        return None
    fault = bench.attempt(yardstick, strict=strict)
    return Finding(case, yardstick, fault) if fault.is_wrong else None


def narrow(bench: Bench, whole: Finding, stage: str) -> Finding:
    """The fewest of its calls that show the same fault, which enters at `stage`."""
    if stage != STAGES[-1]:  # It is much quicker to stop there.
        small = _narrow(bench.up_to(stage), whole)
        if small is whole or (fault := bench.attempt(small.yardstick)).is_like(whole.fault):
            return whole if small is whole else dataclasses.replace(small, fault=fault)
    return _narrow(bench, whole)


def _narrow(bench: Bench, whole: Finding) -> Finding:
    best, case = whole, whole.case
    backward = case.backward and (whole.fault.failure or whole.fault.outcome.phase == "backward")

    def shows(nodes: list[Node]) -> bool:
        nonlocal best
        found = test(bench, case.call, nodes, backward=bool(backward), overwrite=case.overwrite)
        if found and found.fault.is_like(whole.fault):
            best = found
        return best is found

    cut.shrink(list(case.nodes), shows)
    return best
