"""Dynamo: could code in the frames being traced catch an `AssertionError` raised here?"""

from __future__ import annotations

import builtins
import contextlib
import dis
from collections.abc import Iterator
from itertools import pairwise
from typing import Any


def may_catch(tx: Any) -> bool:
    while tx is not None:
        if any(_catches(tx, start) for start in _handlers(tx)):
            return True
        if any(_may_swallow(tx, block.with_context) for block in tx.block_stack):
            return True
        tx = tx.parent
    return False


def _handlers(tx: Any) -> Iterator[int]:
    """Where each handler around the current instruction starts, innermost first."""
    entry = tx.current_instruction.exn_tab_entry
    seen = set()
    while entry is not None and (start := tx.indexof[entry.target]) not in seen:
        seen.add(start)
        if entry.target.opname == "PUSH_EXC_INFO":
            yield start + 1
        entry = entry.target.exn_tab_entry


def _catches(tx: Any, at: int) -> bool:
    """Walk a handler's `except` clauses. `with` and `finally` handlers have none."""
    while True:
        clause = []
        while tx.instructions[at].opname.startswith(("LOAD_", "BUILD_TUPLE", "EXTENDED_ARG")):
            clause.append(tx.instructions[at])
            at += 1
        opname = tx.instructions[at].opname
        if opname != "CHECK_EXC_MATCH":
            is_bare_except = opname == "POP_TOP" and not clause
            return is_bare_except or opname in ("CHECK_EG_MATCH", "COPY", "BUILD_LIST")
        if any(_names_assertion_error(tx, load) for load in clause if "LOAD_" in load.opname):
            return True
        at = tx.indexof[tx.instructions[at + 1].target]


def _names_assertion_error(tx: Any, load: Any) -> bool:
    """True unless the name is plainly a global class that eager's error is not."""
    if load.opname != "LOAD_GLOBAL":
        return True
    caught = tx.f_globals.get(load.argval, getattr(builtins, load.argval, None))
    return not isinstance(caught, type) or issubclass(AssertionError, caught)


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
