"""A branch on a tensor stays in the graph if all that it can change is whether the code raises.

If one arm can only raise, the branch is a check. Otherwise both arms are traced up to where they
meet, as in `assert a or b`, and the checks found on the way hold only where their arm is taken.
"""

from __future__ import annotations

import dis
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch._dynamo import config, symbolic_convert
from torch._dynamo.variables import ConstantVariable

from ..._capture.branching import assert_
from ..._capture.flow import is_branch
from ..ops import STATEMENT
from ..patches import Function, Patches
from . import scalars
from .capture import add_check, assumptions
from .scalars import Scalar, call, truth
from .speculation import Attempt, flow_of, is_enabled, may_reach_check


def apply(patches: Patches) -> None:
    hooks = {"COMPARE_OP": scalars.compare, "BINARY_OP": scalars.arithmetic}
    hooks |= {"UNARY_NEGATIVE": scalars.negative, "UNARY_NOT": _not}
    for translator in _subclasses(symbolic_convert.InstructionTranslatorBase):
        for opcode, name in enumerate(dis.opname[:256]):
            if hook := _branch if is_branch(name) else hooks.get(name):
                patches.wrap_item(translator.dispatch_table, opcode, hook)
    # A backend may run AOTAutograd itself before it calls Inductor.
    torch.fx.proxy._COPY_META_FIELDS.append(STATEMENT)
    patches.on_undo(lambda: torch.fx.proxy._COPY_META_FIELDS.remove(STATEMENT))


def _subclasses(cls: Any) -> Iterator[Any]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _subclasses(subclass)


def _not(original: Function, tx: Any, instruction: Any) -> None:
    value = tx.stack[-1]
    attempt = value.attempt if type(value) is Scalar else Attempt(tx)
    if type(value) is Scalar or (
        scalars.is_single(value) and attempt.is_open and is_enabled(tx) and may_reach_check(tx)
    ):
        return tx.push(Scalar(truth(tx, tx.pop(), want=False), bool, attempt))
    return original(tx, instruction)


def _branch(original: Function, tx: Any, jump: Any) -> None:
    condition = tx.stack[-1]
    if not config.rewrite_assert_with_torch_assert:
        return original(tx, jump)
    if not scalars.depends_on_data(condition):
        stock: Function = partial(_as_plain_branch, original) if assumptions(tx) else original
        return stock(tx, jump)
    flow, at = flow_of(tx), tx.instruction_pointer - 1
    jumps_if = "IF_TRUE" in jump.opname
    starts = flow.arms(at)
    raising = flow.raising_arms(at)

    is_stock = jumps_if and False in raising and flow.is_plain_assert(raising[False])
    is_symbol = type(condition) is not Scalar and not condition.is_tensor()
    if is_stock and is_symbol and not assumptions(tx):
        return original(tx, jump)  # Stock learns the symbol's range from it.
    if scalars.has_truth(condition) and (is_stock or is_enabled(tx) or _is_torch_assert(tx)):
        if len(raising) == 1:
            ((fails_if, arm),) = raising.items()
            if add_check(tx, lambda: truth(tx, condition, want=not fails_if), arm):
                return _take(tx, jump, not fails_if)
        elif not raising and (attempt := Attempt(tx)).is_open:
            if _return_early(tx, attempt, jump, starts):
                return None
            if may_reach_check(tx) and (join := flow.join(at)) is not None:
                return _trace_both(tx, attempt, jump, join)
    return _as_plain_branch(original, tx, jump)


def _as_plain_branch(original: Function, tx: Any, jump: Any) -> None:
    """Without stock's own capture of asserts, which knows nothing of handlers or assumptions."""
    with config.patch(rewrite_assert_with_torch_assert=False):
        return original(tx, jump)


def _is_torch_assert(tx: Any) -> bool:
    return tx.f_code is assert_.__code__


def _take(tx: Any, jump: Any, value: bool) -> None:
    """Go where the branch goes if its condition has this truth value."""
    jumps = ("IF_TRUE" in jump.opname) == value
    if not (jumps and jump.opname.endswith("OR_POP")):
        tx.pop()
    if jumps:
        tx.jump(jump)


def _trace_both(tx: Any, attempt: Attempt, jump: Any, join: Hashable) -> None:
    flow, condition = flow_of(tx), tx.stack[-1]
    stack, start = list(tx.stack), tx.instruction_pointer
    ends = {}
    with attempt.unasked(tx):
        for value in (True, False):
            tx.stack[:], tx.instruction_pointer = stack, start
            _take(tx, jump, value)
            assumptions(tx, own=True).append((condition, value))
            while flow.place(tx.instruction_pointer) != join:
                if not tx.stack[len(stack) :] and (arm := flow.raising_arm(tx.instruction_pointer)):
                    if not add_check(tx, None, arm):
                        attempt.give_up()
                    break
                if not tx.step() or tx.current_instruction.opname == "RAISE_VARARGS":
                    attempt.give_up()
            else:
                ends[value] = list(tx.stack), tx.instruction_pointer
            assumptions(tx, own=True).pop()
        tx.stack[:], tx.instruction_pointer = next(iter(ends.values()))
        if len(ends) == 2:
            tx.stack[:] = [
                a if a is b else _either(tx, attempt, condition, a, b)
                for a, b in zip(ends[True][0], ends[False][0], strict=True)
            ]


def _return_early(tx: Any, attempt: Attempt, jump: Any, starts: dict[bool, int]) -> bool:
    """`if bad: return False` in a function that a check calls, and so `all()` and `any()`."""
    results = {value: flow_of(tx).returned_bool(start) for value, start in starts.items()}
    returns_if = next((value for value, result in results.items() if result is not None), None)
    if returns_if is None or tx.parent is None or not may_reach_check(tx.parent):
        return False
    if assumptions(tx, own=True) and "early_returns" not in vars(tx):
        return False
    condition, is_first = tx.stack[-1], "early_returns" not in vars(tx)
    vars(tx).setdefault("early_returns", []).append((condition, returns_if, results[returns_if]))
    assumptions(tx, own=True).append((condition, not returns_if))
    _take(tx, jump, not returns_if)
    if not is_first:
        return True
    with attempt.unasked(tx):
        while tx.step():
            pass
        result = tx.symbolic_result
        for condition, returns_if, constant in reversed(tx.early_returns):
            arms = ConstantVariable.create(constant), result
            result = _either(tx, attempt, condition, *(arms if returns_if else arms[::-1]))
        tx.symbolic_result = result
    raise symbolic_convert.ReturnValueOp


def _either(tx: Any, attempt: Attempt, condition: Any, if_true: Any, if_false: Any) -> Scalar:
    """`if_true if condition else if_false`, in the form that splits best into separate tests."""

    def known(arm: Any, there: bool) -> bool | None:
        if arm is condition:
            return there
        is_constant = type(arm) is not Scalar and arm.is_python_constant()
        return bool(arm.as_python_constant()) if is_constant else None

    def is_bool(arm: Any) -> bool:
        return (arm.kind if type(arm) is Scalar else arm.python_type()) is bool

    def of(arm: Any) -> Any:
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
