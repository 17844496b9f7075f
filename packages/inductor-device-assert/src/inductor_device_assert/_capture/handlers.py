"""The `try` and `with` blocks around a check. A graph can't hand its error to them."""

from __future__ import annotations

import builtins
import contextlib
import dis
from itertools import pairwise
from types import CodeType
from typing import Any

from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator

from .flow import Flow
from .trace import current, outwards, position

Raised = type[BaseException] | None
"""None stands for any exception."""


def has_cleanup(innermost: Translator, at: int) -> bool:
    """Whether user code would run while an error from this position leaves the traced frames."""
    for tx in outwards(innermost):
        flow = current().flow(tx)
        starts = flow.handlers(at if tx is innermost else position(tx))
        if tx.active_generic_context_managers or not all(is_with(flow, at) for at in starts):
            return True
    return len(innermost.exn_vt_stack) > 0  # The error would have the one being handled as context.


def may_catch(innermost: Translator, at: int, raised: Raised) -> bool:
    """Whether the traced frames might go on after an error from this position."""
    for tx in outwards(innermost):
        flow = current().flow(tx)
        starts = flow.handlers(at if tx is innermost else position(tx))
        is_subscript = tx.parent and "BINARY_" in tx.parent.current_instruction.opname
        if (
            (tx.parent is not None and is_signal(tx.f_code, raised) and not is_subscript)
            or any(catches(flow, tx.f_globals, start, raised) for start in starts)
            or any(may_swallow(_manager(tx, x)) for x in tx.active_generic_context_managers)
        ):
            return True
    return False


def is_signal(code: CodeType, raised: Raised) -> bool:
    """Python itself catches some errors: in a `for` loop, or on the way to `__getattr__`."""
    signals = (StopIteration, AttributeError, *[IndexError] * (code.co_name == "__getitem__"))
    return issubclass(raised, signals) if raised else code.co_name.startswith(("__next", "__get"))


def is_with(flow: Flow, handler: int) -> bool:
    return flow.instructions[handler].opname == "WITH_EXCEPT_START"


def catches(flow: Flow, scope: dict[str, object], at: int, raised: Raised) -> bool:
    """Walk a handler's `except` clauses. What is left is a bare `except`, `finally` or `with`."""
    while True:
        start, clause = at, []
        while flow.instructions[at].opname.startswith(("LOAD_", "BUILD_TUPLE", "EXTENDED_ARG")):
            clause.append(flow.instructions[at])
            at += 1
        opname = flow.instructions[at].opname
        if opname != "CHECK_EXC_MATCH":
            is_bare = flow.instructions[start].opname == "POP_TOP"
            if is_bare or opname in ("CHECK_EG_MATCH", "COPY", "BUILD_LIST"):
                return True
            return not (is_with(flow, at) or flow.only_raises(start))
        if any(_may_match(scope, load, raised) for load in clause if "LOAD_" in load.opname):
            return True
        at = flow.position(flow.instructions[at + 1].target)


def _may_match(scope: dict[str, object], load: Instruction, raised: Raised) -> bool:
    """True unless the name is plainly a global class that eager's error is not."""
    if load.opname != "LOAD_GLOBAL" or raised is None:
        return True
    caught = scope.get(load.argval, getattr(builtins, load.argval, None))
    return not isinstance(caught, type) or issubclass(raised, caught)


def _manager(tx: Translator, context: Any) -> Any:
    """The context manager, or the code of its generator if the trace has made that."""
    effects = tx.output.side_effects
    is_generator = isinstance(context.cm_obj, contextlib._GeneratorContextManager)
    if is_generator and effects.has_pending_mutation_of_attr(context, "gen"):
        return effects.load_attr(context, "gen").get_code()  # type: ignore[attr-defined]
    return context.cm_obj


def may_swallow(manager: Any) -> bool:
    """False only for a context manager, its class or its generator that plainly lets errors by."""
    if isinstance(manager, contextlib._GeneratorContextManager):
        manager = manager.gen.gi_code  # type: ignore[attr-defined]
    if isinstance(manager, CodeType):
        names = [instruction.opname for instruction in dis.get_instructions(manager)]
        return "CHECK_EXC_MATCH" in names or ("PUSH_EXC_INFO", "POP_TOP") in pairwise(names)
    code = getattr(manager.__exit__, "__code__", None)  # Those written in C are files and locks.
    return code is not None and any(
        (now.opname == "RETURN_CONST" and now.argval)
        or (now.opname == "RETURN_VALUE" and (before.opname != "LOAD_CONST" or before.argval))
        for before, now in pairwise(dis.get_instructions(code))
    )
