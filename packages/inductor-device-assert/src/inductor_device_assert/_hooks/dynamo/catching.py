"""Could code in the frames being traced catch an error raised here? A graph can't hand it over."""

from __future__ import annotations

import builtins
import contextlib
import dis
from itertools import pairwise
from typing import Any

from torch._dynamo.variables import WithExitFunctionVariable

from ..._capture.flow import Flow
from .speculation import flow_of

Raised = type[BaseException] | None
"""None stands for any exception."""


def may_catch(tx: Any, instruction: Any, *raised: Raised) -> bool:
    while tx is not None:
        if tx.parent is not None and _is_signal(tx, raised):
            return True
        flow = flow_of(tx)
        if any(catches(flow, tx.f_globals, at, raised) for at in handlers(flow, instruction)):
            return True
        exits = [item.ctx for item in tx.stack if type(item) is WithExitFunctionVariable]
        blocks = [block.with_context for block in tx.block_stack]
        if any(_may_swallow(tx, context) for context in exits + blocks):
            return True
        tx = tx.parent
        instruction = tx and tx.current_instruction
    return False


def _is_signal(tx: Any, raised: tuple[Raised, ...]) -> bool:
    """Python itself catches some errors: in a `for` loop, or on the way to `__getattr__`."""
    signals: tuple[type, ...] = (StopIteration, AttributeError)
    if (
        tx.f_code.co_name == "__getitem__"
        and tx.parent.current_instruction.opname != "BINARY_SUBSCR"
    ):
        signals += (IndexError,)
    return any(kind and issubclass(kind, signals) for kind in raised)


def handlers(flow: Flow, instruction: Any) -> list[int]:
    """Where each handler around the instruction starts, innermost first."""
    entry, seen, starts = instruction.exn_tab_entry, set(), []
    while entry is not None and (start := flow.position(entry.target)) not in seen:
        seen.add(start)
        if entry.target.opname == "PUSH_EXC_INFO":
            starts.append(start + 1)
        entry = entry.target.exn_tab_entry
    return starts


def catches(flow: Flow, scope: dict[str, Any], at: int, raised: tuple[Raised, ...]) -> bool:
    """Walk a handler's `except` clauses. What is left is a bare `except`, `finally` or `with`."""
    while True:
        start, clause = at, []
        while flow.instructions[at].opname.startswith(("LOAD_", "BUILD_TUPLE", "EXTENDED_ARG")):
            clause.append(flow.instructions[at])
            at += 1
        opname = flow.instructions[at].opname
        if opname != "CHECK_EXC_MATCH":
            if (
                opname in ("CHECK_EG_MATCH", "COPY", "BUILD_LIST")
                or flow.instructions[start].opname == "POP_TOP"
            ):
                return True
            return opname != "WITH_EXCEPT_START" and not flow.only_raises(start)
        if any(_may_match(scope, load, raised) for load in clause if "LOAD_" in load.opname):
            return True
        at = flow.position(flow.instructions[at + 1].target)


def _may_match(scope: dict[str, Any], load: Any, raised: tuple[Raised, ...]) -> bool:
    """True unless the name is plainly a global class that eager's error is not."""
    if load.opname != "LOAD_GLOBAL" or None in raised:
        return True
    caught = scope.get(load.argval, getattr(builtins, load.argval, None))
    return not isinstance(caught, type) or any(kind and issubclass(kind, caught) for kind in raised)


def _may_swallow(tx: Any, context: Any) -> bool:
    """Whether a user's context manager has any way to stop an exception."""
    manager = getattr(context, "cm_obj", None)
    if manager is None:
        return False
    if isinstance(manager, contextlib._GeneratorContextManager):
        return _has_except_clause(_generator_code(tx, context))
    code = getattr(type(manager).__exit__, "__code__", None)
    return code is not None and _may_return_true(code)


def _generator_code(tx: Any, context: Any) -> Any:
    side_effects = tx.output.side_effects
    if side_effects.has_pending_mutation_of_attr(context, "gen"):  # Made during this trace.
        return side_effects.load_attr(context, "gen").get_code()
    return context.cm_obj.gen.gi_code


def _has_except_clause(code: Any) -> bool:
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    return "CHECK_EXC_MATCH" in names or ("PUSH_EXC_INFO", "POP_TOP") in pairwise(names)


def _may_return_true(code: Any) -> bool:
    for before, instruction in pairwise(dis.get_instructions(code)):
        if instruction.opname == "RETURN_CONST" and instruction.argval:
            return True
        if instruction.opname == "RETURN_VALUE" and (
            before.opname != "LOAD_CONST" or before.argval
        ):
            return True
    return False
