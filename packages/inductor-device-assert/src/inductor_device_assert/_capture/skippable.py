"""Trace code that eager may skip, such as `b` in `assert a or b`. The graph always runs it.

Each instruction, call and op in such code must be one that `allowed` lists. What is left can still
use up an iterator or fill a list, so those must be ones that no other code can see.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch._dynamo import variables as v
from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.utils import run_node
from torch._dynamo.variables import VariableTracker
from torch.fx import Node, map_arg

from .._install.patches import Function
from . import allowed
from .recompute import evidence
from .scalars import Scalar
from .trace import Attempt, current, outwards

ITERATING = {
    "FOR_ITER",
    "CONTAINS_OP",
    "UNPACK_SEQUENCE",
    "UNPACK_EX",
    "LIST_EXTEND",
    "CALL_FUNCTION_EX",
}

_INLINED = (v.UserFunctionVariable, v.NestedUserFunctionVariable, v.UnspecializedNNModuleVariable)
_INLINED += (v.PolyfilledFunctionVariable, v.functions.LocalGeneratorFunctionVariable)  # type: ignore[assignment]


@contextmanager
def skippable(attempt: Attempt, outer_frame: Translator | None) -> Iterator[None]:
    """`outer_frame` is the innermost frame that is still running when this code ends."""
    tx, trace = attempt.tx, current()
    graph = tx.output.graph
    before, attempt.outer_frame = next(iter(reversed(graph.nodes))), outer_frame
    trace.skipped_from.append(attempt)
    with attempt.trying():
        yield
        for node in reversed(graph.nodes):
            if node is before:
                break
            if tx.output.should_exit or not _only_computes(tx, node):
                attempt.give_up(f"code that eager may skip calls {node.name}")
    trace.skipped_from.pop()


def before_mutation(original: Function, effects: object, item: v.VariableTracker) -> bool:
    if (trace := current(None)) and trace.skipped_from:
        _require_private(trace.skipped_from[-1], item)
    return original(effects, item)


def instruction(original: Function, tx: Translator, instruction: Instruction) -> None:
    """The hook on each opcode that is not allowed, or that iterates."""
    if attempts := current().skipped_from:
        if instruction.opname in ITERATING:
            operands = 3 if instruction.opname == "CALL_FUNCTION_EX" else 1
            _require_private_iterators(attempts[-1], tx.stack[-operands:])
        elif not _is_polyfill(tx):
            attempts[-1].give_up(f"code that eager may skip runs {instruction.opname}")
    original(tx, instruction)


@contextmanager
def call(
    tx: Translator, callee: VariableTracker, owner: Any, method: str, function: object, args: object
) -> Iterator[None]:
    """Around a call in such code. A function that Dynamo inlines is judged by what it runs."""
    attempt = current().skipped_from[-1]
    refuse = f"code that eager may skip calls {method or getattr(function, '__name__', callee)}"
    is_torch = isinstance(callee, v.TorchInGraphFunctionVariable)
    if is_torch or _is_polyfill(tx) or any(function is builtin for builtin in allowed.BUILTINS):
        _require_private_iterators(attempt, args)
    elif not isinstance(callee, _INLINED):
        is_on_tensor = owner is not None and owner.is_tensor()
        if not (allowed.is_reading_method(method) if is_on_tensor else method in allowed.METHODS):
            attempt.give_up(refuse)
    yield
    # What returns nothing is there for its effect. The ops of the others are judged at the end.
    if is_torch and type(result := tx.stack[-1]) is not Scalar and result.is_constant_none():
        attempt.give_up(refuse)


def _is_polyfill(tx: Translator) -> bool:
    """Dynamo writes some builtins in Python, with helpers of its own."""
    return tx.f_globals.get("__name__", "").startswith("torch._dynamo.polyfills")


def _require_private_iterators(attempt: Attempt, operands: object) -> None:
    for variable in _reachable(operands):
        if type(variable) is not Scalar and _is_iterator(variable):
            _require_private(attempt, variable)


def _is_iterator(variable: Any) -> bool:
    try:
        kind = variable.python_type() if variable.is_realized() else variable.peek_type()
    except NotImplementedError:  # A cell has no type, and nor have some iterators.
        return isinstance(variable, v.IteratorVariable)
    return hasattr(kind, "__next__")


def _require_private(attempt: Attempt, item: v.VariableTracker) -> None:
    roots: list[Any] = list(attempt.tx.output.side_effects.store_attr_mutations.values())
    for tx in outwards(attempt.outer_frame):
        roots += [tx.symbolic_locals, getattr(tx, "symbolic_cellvars", {}), tx.stack]
    visible = _reachable(roots)
    for generator in [x for x in visible if type(x) is v.functions.LocalGeneratorObjectVariable]:
        visible += _reachable(
            [generator.inline_tracer.symbolic_locals, generator.inline_tracer.stack]
        )
    if item.source is not None or any(variable is item for variable in visible):
        attempt.give_up("code that eager may skip changes an object, or advances an iterator")


def _reachable(roots: object) -> list[Any]:
    found: list[Any] = []
    v.VariableTracker.visit(found.append, roots)
    return found


def _only_computes(tx: Translator, node: Node) -> bool:
    if (
        node.op in ("placeholder", "get_attr")
        or node.target is evidence
        or node in current().conditional
    ):
        return True
    if "example_value" not in node.meta or node.meta.get("unbacked_bindings"):
        return False
    args, kwargs = map_arg((node.args, node.kwargs), lambda operand: operand.meta["example_value"])
    with tx.output.fake_mode, allowed.OnlyAllowedOps():
        run_node(tx.output, node, args, kwargs, None)
    return True
