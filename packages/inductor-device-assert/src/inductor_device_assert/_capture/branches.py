"""A branch on a tensor stays in the graph if all that it can change is whether the code raises.

If one arm can only raise, the branch is a check. Otherwise both arms are traced up to where they
meet, as in `assert a or b`, and the checks found on the way hold only where their arm is taken.
"""

from __future__ import annotations

import dis
import inspect
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch._dynamo import config, symbolic_convert
from torch._dynamo.bytecode_transformation import Instruction
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables import ConstantVariable, VariableTracker

from .._install.patches import Function, Patches
from . import allowed, scalars, skippable
from .flow import IS_KNOWN_PYTHON, is_branch
from .planning import add_branch, as_in_stock, may_break
from .scalars import Scalar, call, truth
from .substitutes import assert_
from .trace import Assumption, Attempt, current, position


def hook_opcodes(patches: Patches) -> None:
    hooks = {"COMPARE_OP": scalars.compare, "BINARY_OP": scalars.arithmetic}
    hooks |= {"UNARY_NEGATIVE": scalars.negative, "UNARY_NOT": _not}
    for opcode, name in enumerate(dis.opname[:256]):
        hook = _branch if is_branch(name) else hooks.get(name)
        if name in skippable.ITERATING or not (allowed.only_evaluates(name) or name[0] == "<"):
            hook = skippable.instruction
        if hook and IS_KNOWN_PYTHON:
            for translator in _subclasses(Translator):
                patches.wrap_item(translator.dispatch_table, opcode, hook)


def _subclasses(cls: type[Translator]) -> Iterator[type[Translator]]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _subclasses(subclass)


def _not(original: Function, tx: Translator, instruction: Instruction) -> None:
    value = tx.stack[-1]
    if type(value) is Scalar:
        attempt = value.attempt
    elif not (scalars.is_single(value) and (attempt := Attempt(tx)).begin(tx)):
        return original(tx, instruction)
    return tx.push(Scalar(truth(tx, tx.pop(), want=False), bool, attempt))


def _branch(original: Function, tx: Translator, jump: Instruction) -> None:
    trace, condition = current(), tx.stack[-1]
    if not trace.is_enabled:
        return as_in_stock(tx, partial(original, tx, jump))
    at = position(tx)
    trace.frame(tx).visits[at] += 1
    if not scalars.depends_on_data(condition):
        is_after_is = tx.instructions[at - 1].opname == "IS_OP"
        if is_after_is and trace.flow(tx).skips_builtin(at) and Attempt(tx).begin(tx):
            return _take(tx, jump, False)
        if trace.assumptions:
            return _as_plain_branch(original, tx, jump)
        return original(tx, jump)

    flow = trace.flow(tx)
    is_plain = flow.is_plain_assert(at) and not trace.assumptions and type(condition) is not Scalar
    if is_plain and not condition.is_tensor():
        return original(tx, jump)  # Stock learns the symbol's range from it.
    trace.refusal = ""
    if not scalars.has_truth(condition):
        trace.refusal = "its condition does not have exactly one element"
        if is_plain and not may_break(tx):
            return as_in_stock(tx, partial(original, tx, jump))
    elif len(raising := flow.raising_arms(at)) == 1:
        ((fails_if, arm),) = raising.items()
        is_plain |= tx.f_code is assert_.__code__ and not may_break(tx)
        if add_branch(tx, lambda: truth(tx, condition, want=not fails_if), arm, is_plain):
            return _take(tx, jump, not fails_if)
    elif not raising:
        if _return_early(tx, attempt := Attempt(tx), jump):
            return None
        if (join := flow.join(at)) is not None and attempt.begin(tx):
            return _trace_both(tx, attempt, jump, join)
        trace.refusal = trace.refusal or "the branch decides more than whether to raise"
    return _as_plain_branch(original, tx, jump)


def _as_plain_branch(original: Function, tx: Translator, jump: Instruction) -> None:
    """Without stock's own capture of asserts, which knows nothing of handlers or assumptions."""
    with config.patch(rewrite_assert_with_torch_assert=False):
        return original(tx, jump)


def _take(tx: Translator, jump: Instruction, value: bool) -> None:
    """Go where the branch goes if its condition has this truth value."""
    jumps = ("IF_TRUE" in jump.opname) == value
    if not (jumps and jump.opname.endswith("OR_POP")):
        tx.pop()
    if jumps:
        tx.jump(jump)


def _trace_both(tx: Any, attempt: Attempt, jump: Instruction, join: Hashable) -> None:
    trace, condition, at = current(), tx.stack[-1], position(tx)
    flow, stack = trace.flow(tx), list(tx.stack)
    ends = {}
    with skippable.skippable(attempt, outer_frame=tx):
        for value in (True, False):
            tx.stack[:], tx.instruction_pointer = stack, at + 1
            _take(tx, jump, value)
            trace.assumptions.append(Assumption(tx, at, condition, value))
            while flow.place(tx.instruction_pointer) != join:
                if not tx.stack[len(stack) :] and (arm := flow.raising_arm(tx.instruction_pointer)):
                    if not add_branch(tx, None, arm):
                        attempt.give_up()
                    break
                if not tx.step():
                    attempt.give_up()
            else:
                ends[value] = list(tx.stack), tx.instruction_pointer
            trace.assumptions.pop()
        tx.stack[:], tx.instruction_pointer = next(iter(ends.values()))
        if len(ends) == 2:
            tx.stack[:] = [
                a if a is b else _either(tx, attempt, condition, a, b)
                for a, b in zip(ends[True][0], ends[False][0], strict=True)
            ]


def _return_early(tx: Any, attempt: Attempt, jump: Instruction) -> bool:
    """`if bad: return False` in a function that a check calls, and so `all()` and `any()`."""
    trace, condition, at = current(), tx.stack[-1], position(tx)
    flow = trace.flow(tx)
    results = {value: flow.returned_bool(start) for value, start in flow.arms(at).items()}
    returns_if = next((value for value, result in results.items() if result is not None), None)
    is_generator = tx.f_code.co_flags & inspect.CO_GENERATOR
    if returns_if is None or tx.parent is None or is_generator or not attempt.begin(tx.parent):
        return False
    outer = trace.skipped_from[-1] if trace.skipped_from else None
    is_first = outer is None or outer.tx is not tx
    if outer and not is_first and outer.outer_frame is tx:
        return False
    start = len(trace.assumptions)
    trace.assumptions.append(Assumption(tx, at, condition, not returns_if, results[returns_if]))
    _take(tx, jump, not returns_if)
    if not is_first:
        return True
    with skippable.skippable(attempt, outer_frame=tx.parent):
        while tx.step():
            pass
        while len(trace.assumptions) > start:
            _, _, condition, goes_on_if, constant = trace.assumptions.pop()
            arms = tx.symbolic_result, ConstantVariable.create(constant)
            tx.symbolic_result = _either(tx, attempt, condition, *arms[:: 1 if goes_on_if else -1])
    raise symbolic_convert.ReturnValueOp


def _either(
    tx: Translator,
    attempt: Attempt,
    condition: VariableTracker,
    if_true: VariableTracker,
    if_false: VariableTracker,
) -> Scalar:
    """`if_true if condition else if_false`, in the form that splits best into separate tests."""

    def known(arm: VariableTracker, there: bool) -> bool | None:
        if arm is condition:
            return there
        is_constant = type(arm) is not Scalar and arm.is_python_constant()
        return bool(arm.as_python_constant()) if is_constant else None

    def is_bool(arm: VariableTracker) -> bool:
        return (arm.kind if type(arm) is Scalar else arm.python_type()) is bool

    def of(arm: VariableTracker) -> Any:
        if not scalars.has_truth(arm):
            attempt.give_up()
        return truth(tx, arm)

    first, second = known(if_true, True), known(if_false, False)
    if first is not None and second is not None and first != second:
        result = truth(tx, condition, first)
    elif second is not None:
        combine = torch.logical_or if second else torch.logical_and
        result = call(tx, combine, truth(tx, condition, not second), of(if_true))
    elif first is not None:
        combine = torch.logical_or if first else torch.logical_and
        result = call(tx, combine, truth(tx, condition, first), of(if_false))
    else:
        taken = call(tx, torch.logical_and, truth(tx, condition), of(if_true))
        other = call(tx, torch.logical_and, truth(tx, condition, False), of(if_false))
        result = call(tx, torch.logical_or, taken, other)
    return Scalar(result, bool if is_bool(if_true) and is_bool(if_false) else None, attempt)
