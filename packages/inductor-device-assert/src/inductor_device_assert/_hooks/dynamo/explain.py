"""When a check fails, run the arm that eager would have run, so that the error is eager's.

A passing call pays for none of this. Dynamo's bytecode hands the wrapper here the few objects that
the arms mention, and tensors that the graph computed are computed again by a `Replay`.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.eval_frame import reset_code, set_code_exec_strategy
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.types import FrameAction, FrameExecStrategy

from ..._capture.outline import StandIns
from ..._report.failure import Explain, failure_of
from ..._runtime.block import current_block
from ..patches import Function, Patches
from .arm import Arm
from .replay import Replay
from .variables import Values, Variables


def apply(patches: Patches) -> None:
    patches.wrap(OutputGraph, "call_user_compiler", _compile)
    patches.wrap(PyCodegen, "make_call_generated_code", _pass_sources)
    # A GraphModule reads the traceback of any error that passes through it. With `fullgraph`,
    # Dynamo would replace that error with its own, about the generators in this code.
    for function in (traceback.walk_tb, traceback.StackSummary.extract):
        code, skip = function.__code__, FrameAction.SKIP
        set_code_exec_strategy(code, FrameExecStrategy(skip, skip))
        patches.on_undo(partial(reset_code, code))


@dataclass
class Explanations:
    """The arms of one graph whose errors can't be known at compile time."""

    arms: list[tuple[Arm, Variables, list[int]]] = field(default_factory=list)
    sources: dict[Any, int] = field(default_factory=dict)
    replay: Replay | None = None
    _globals: dict[tuple[int, str], dict[str, Any]] = field(default_factory=dict)

    def add(self, arm: Arm, variables: Variables) -> int:
        positions = [self.sources.setdefault(s, len(self.sources)) for s in variables.sources]
        scope = variables.scope
        self._globals.update({(id(scope), name): scope for name in arm.globals & scope.keys()})
        self.arms.append((arm, variables, positions))
        return len(self.arms) - 1

    def wrap(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        inputs = slice(-len(self.sources) or None)
        snapshot = self.replay.snapshot if self.replay and self.replay.is_random else None

        def call(*args: Any) -> Any:
            seeds = snapshot and snapshot()
            if (block := current_block()) is not None:
                block.explain = self._explainer(args, seeds)
            try:
                return compiled(*args[inputs])
            except BaseException as error:
                if (failure := failure_of(error)) is None or failure.site.arm is None:
                    raise
            finally:
                if block is not None:
                    block.explain = None
            raise failure.error(self._explainer(args, seeds))

        return call

    def _explainer(self, args: Sequence[Any], seeds: Any) -> Explain:
        """It may run many calls later, by when a global such as a step counter has moved on."""
        then = {key: scope.get(key[1]) for key, scope in self._globals.items()}
        return partial(self._raised, args, self.replay and self.replay.state(seeds), then)

    def _raised(
        self, args: Sequence[Any], state: Any, then: Any, number: int
    ) -> BaseException | None:
        arm, variables, positions = self.arms[number]
        split = len(args) - len(self.sources)
        computed: Sequence[Any] = variables.shapes
        reproduced = not computed
        if variables.shapes and self.replay:
            found, reproduced = self.replay.run(number, args[:split], state)
            computed = found or computed
        if not reproduced:
            computed = list(map(StandIns(trust_numbers=True).tensor, computed))

        def scope(real: dict[str, Any]) -> dict[str, Any]:
            moved = {n: v for (at, n), v in then.items() if at == id(real) and real.get(n) is not v}
            return real | moved if moved else real

        values = Values([args[split + position] for position in positions], computed, scope)
        kind = arm.only_error_class(variables.scope)
        try:
            arm.run(variables.rebuild(values), scope(variables.scope))
        except BaseException as error:
            if reproduced or isinstance(error, kind or ()):
                return error.with_traceback(None)
        # The arm could not do without a real value.
        return kind.__new__(kind, "?") if kind else None


def explanations(output: Any) -> Explanations:
    return vars(output).setdefault("assert_explanations", Explanations())


def _compile(original: Function, output: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
    if "assert_explanations" not in vars(output):
        return original(output, gm, *args, **kwargs)
    known = explanations(output)
    if known.replay is None and any(variables.shapes for _, variables, _ in known.arms):
        known.replay = Replay(gm)
    for _, variables, _ in known.arms:
        variables.detach()
    return known.wrap(original(output, gm, *args, **kwargs))


def _pass_sources(original: Function, codegen: Any, name: str) -> None:
    original(codegen, name)
    output = codegen.tx.output
    if "assert_explanations" in vars(output) and (sources := explanations(output).sources):
        count, emitted = len(output.graphargs), codegen._output
        end = 1 + max(at for at, instruction in enumerate(emitted) if instruction.opname == "CALL")
        after = emitted[end:]
        del emitted[end - len(create_call_function(count, False)) :]
        codegen.foreach(sources)
        codegen.extend_output([*create_call_function(count + len(sources), False), *after])
