"""What a compiled frame does when a check fails whose error is not a constant.

Dynamo's bytecode calls the graph through a wrapper. When the graph fails, the wrapper returns a
function instead of the graph's outputs, and the frame ends by calling that with its own arguments.
Inside `deferred()` the frame is long gone by then, and the error is built from its `Variables`.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch._dynamo import bytecode_transformation as bytecode
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.eval_frame import reset_code, set_code_exec_strategy
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._guards import Source
from torch.fx import GraphModule

from .._install.patches import Function, Patches
from .._ir.fx import calls, graphs
from .._runtime.deferred_block import current_block
from .._runtime.failure import Explain, Failure, claim
from .._runtime.guard import this_thread
from .._runtime.threads import may_be_capturing
from .._runtime.user_graphs import open_captures
from .arm import Arm
from .outline import Needs, StandIns
from .recompute import Recomputer, evidence
from .second_run import argument_names, run_again
from .trace import current
from .tripwire import Spot, Tripwire
from .variables import Values, Variables

_NOT_OF_OPS = (torch.OutOfMemoryError, torch.AcceleratorError)
_UNTRACED = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)


def keep_tracebacks_untraced(patches: Patches) -> None:
    for function in (traceback.walk_tb, traceback.StackSummary.extract):
        set_code_exec_strategy(function.__code__, _UNTRACED)
        patches.on_undo(partial(reset_code, function.__code__))


@dataclass
class Check:
    """How to raise one check's error. A call such as `check()` has no arm."""

    runs_again: bool
    spot: Spot | None
    arm: Arm | None = None
    variables: Variables | None = None
    recomputes: bool = False
    loses_effects: bool = False
    is_for_one_write: bool = False
    """Whether all that a second run would do is make one write to an input."""
    is_reused: bool = False
    """Whether it is in a region that is traced once and run many times."""

    @property
    def needs(self) -> Needs:
        return self.variables.outline.needs if self.variables else Needs.NOTHING


class FailurePath:
    def __init__(self, code: CodeType, scope: dict[str, object]) -> None:
        self.checks: list[Check] = []
        self.sources: dict[Source, int] = {}
        """What the messages read from outside the graph. They follow the graph's own arguments."""
        self.recomputer: Recomputer | None = None
        self.repeats_any_error = False
        """Whether an op's error gets a second run too. Stock's graph break would have made the
        changes that come before a check, whatever fails after it."""
        self._code, self._scope = code, scope
        self._globals: dict[tuple[int, str], dict[str, Any]] = {}

    def add(self, check: Check) -> int:
        if check.needs and check.arm and check.variables:
            for source in check.variables.sources:
                self.sources.setdefault(source, len(self.sources))
            scope = check.variables.scope
            self._globals |= {(id(scope), name): scope for name in check.arm.globals & scope.keys()}
        self.checks.append(check)
        return len(self.checks) - 1

    def wrap(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        inputs = slice(-len(self.sources) or None)
        has_messages = any(check.needs for check in self.checks)
        waits = any(check.needs is Needs.PYTHON for check in self.checks)

        def call(*args: object) -> Any:
            try:
                if not has_messages:
                    return compiled(*args[inputs])
                if not (open_captures and may_be_capturing()):
                    if (block := current_block()) is None:
                        return compiled(*args[inputs])
                    if waits and not block.holds:
                        with block.suspended():
                            return compiled(*args[inputs])
                outer, this_thread.explain = this_thread.explain, self._explainer(args)
                try:
                    return compiled(*args[inputs])
                finally:
                    this_thread.explain = outer
            except BaseException as error:
                if failure := claim(error):
                    return torch._dynamo.disable(partial(self._fail, failure, args).__call__)
                is_of_op = isinstance(error, (RuntimeError, IndexError)) and not (
                    isinstance(error, _NOT_OF_OPS) or hasattr(error, "lineno")
                )
                if not (is_of_op and self.repeats_any_error):
                    raise
                return torch._dynamo.disable(partial(self._repeat, [error]).__call__)

        set_code_exec_strategy(call.__code__, _UNTRACED)
        return call

    def _repeat(self, errors: list[BaseException], *frame: object) -> None:
        run_again(self._code, self._scope, frame, nullcontext())
        raise errors.pop()

    def _fail(self, failure: Failure, args: Sequence[object], *frame: object) -> Any:
        """Raise eager's error. This returns only if a handler in the frame catches it."""
        check = self.checks[failure.site.number or 0]
        if not check.runs_again:
            raise failure.error(self._explainer(args))
        substitute: Callable[[], BaseException]
        substitute = partial(failure.error, self._explainer(args, may_recompute=False))
        tripwire = check.spot and Tripwire(check.spot, substitute)
        lines = {
            (failure.site.place.filename, failure.site.place.lineno),
            *(check.arm.lines if check.arm else ()),
        }
        try:
            result = run_again(self._code, self._scope, frame, tripwire or nullcontext())
            if tripwire and tripwire.has_raised:
                return result
        except torch.OutOfMemoryError:
            pass  # Eager may need more memory than the graph did.
        except BaseException as error:
            passed = {(f.f_code.co_filename, n) for f, n in traceback.walk_tb(error.__traceback__)}
            if lines.isdisjoint(passed):
                raise
            if (described := failure.describe(error)) is error:
                raise
            described.__context__ = error.__context__
            # A variable of this frame would tie the error and its traceback into a cycle.
            substitute = [described.with_traceback(error.__traceback__)].pop
            del described
        raise substitute()

    def _explainer(self, args: Sequence[object], may_recompute: bool = True) -> Explain:
        """It may run many calls later, by when a global such as a step counter has moved on."""
        then = {key: scope.get(key[1]) for key, scope in self._globals.items()}
        return partial(self._run_arm, args, then, self.recomputer if may_recompute else None)

    def _run_arm(
        self, args: Sequence[object], then: Any, recomputer: Recomputer | None, number: int
    ) -> BaseException | None:
        check, split = self.checks[number], len(args) - len(self.sources)
        if not (check.needs and check.arm and (variables := check.variables)):
            return None

        def scope(real: dict[str, Any]) -> dict[str, Any]:
            moved = {n: v for (at, n), v in then.items() if at == id(real) and real.get(n) is not v}
            return real | moved if moved else real

        kind = variables.outline.type
        found = recomputer.run(number, args[:split]) if recomputer and check.recomputes else None
        computed = found or list(map(StandIns(trust_numbers=True).tensor, variables.examples))
        loaded = [args[split + self.sources[source]] for source in variables.sources]
        try:
            if variables.is_complete:
                values = variables.rebuild(Values(loaded, computed, scope))
                check.arm.run(values, scope(variables.scope))
        except BaseException as error:
            if found or check.needs < Needs.SIZES or isinstance(error, kind or ()):
                return error.with_traceback(None)
        with suppress(TypeError):  # The arm could not do without a real value.
            return kind.__new__(kind, *variables.outline.args or "?") if kind else None
        return None


def before_backend(
    original: Function, output: OutputGraph, gm: GraphModule, *args: object, **k: object
) -> Any:
    if (trace := current(None)) is None:  # Dynamo compiles a specialization at its first call.
        return original(output, gm, *args, **k)
    if trace.departs and output.random_calls:
        trace.stand_aside("Dynamo calls `random` before the graph, whether or not the check passes")
    if trace.departs and trace.effects.drops_log and not trace.root.one_graph:
        trace.stand_aside("Dynamo drops the log messages of the functions that it inlines")
    if path := trace.failure_path:
        for check in path.checks:
            is_foreign = check.is_reused and (trace.effects.obstacle() or trace.effects.custom_op())
            check.runs_again &= not (is_foreign or output.random_calls)
        effects = trace.effects
        changes_nothing = not (effects.writes() or effects.custom_op() or effects.obstacle())
        is_lost = any(check.runs_again and check.loses_effects for check in path.checks)
        path.repeats_any_error = (
            trace.departs and is_lost and changes_nothing and not trace.lacks_eager
        )
        if any(check.recomputes for check in path.checks):
            path.recomputer = Recomputer(gm)
            for module in graphs(gm):
                for node in calls(module.graph, evidence):
                    module.graph.erase_node(node)
                module.recompile()
    return original(output, gm, *args, **k)


def call_graph(original: Function, codegen: PyCodegen, name: str) -> None:
    output = codegen.tx.output
    if not (path := (trace := current(None)) and trace.failure_path):
        return original(codegen, name)
    original(codegen, output.install_global("__checked", path.wrap(output.global_scope[name])))

    count, emitted = len(output.graphargs), codegen._output
    end = 1 + max(at for at, instruction in enumerate(emitted) if instruction.opname == "CALL")
    after = emitted[end:]
    del emitted[end - len(bytecode.create_call_function(count, False)) :]
    codegen.foreach(path.sources)
    codegen.extend_output(bytecode.create_call_function(count + len(path.sources), False))

    # The bytecode of `if callable(outputs): return outputs(*arguments, *closure)`.
    code, create = codegen.tx.f_code, bytecode.create_instruction
    passed, names = create("NOP"), argument_names(code)
    jump = "POP_JUMP_IF_TRUE" if sys.version_info >= (3, 12) else "POP_JUMP_FORWARD_IF_TRUE"
    kind = [create("COPY", arg=1), codegen.create_load_attr("__class__")]
    test = [codegen.create_load_const_unchecked(FunctionType), create("IS_OP", arg=1)]
    codegen.extend_output([*kind, *test, create(jump, target=passed), create("PUSH_NULL")])
    if sys.version_info < (3, 13):
        codegen.append_output(create("SWAP", arg=2))
    for name in names:
        opname = "LOAD_DEREF" if name in code.co_cellvars else "LOAD_FAST"
        codegen.append_output(create(opname, argval=name))
    codegen.extend_output([codegen.create_load_closure(name) for name in code.co_freevars])
    codegen.extend_output(bytecode.create_call_function(len(names) + len(code.co_freevars), False))
    codegen.extend_output([create("RETURN_VALUE"), passed, *after])
