"""Calls that make a Python scalar from a tensor, and calls that are checks."""

from __future__ import annotations

import copy
import inspect
import types
from functools import cache, partial
from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.variables import (
    SymNodeVariable,
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import SourcelessBuilder
from torch._dynamo.variables.misc import DebuggingVariable
from torch.distributions import Distribution, constraints
from torch.distributions.utils import lazy_property
from torch.nn.modules.lazy import LazyModuleMixin

from .._install.patches import Function
from .._ir.op import CHECK
from . import scalars, skippable
from . import substitutes as substitutes
from .flow import is_call
from .planning import add_call, as_in_stock, assumed, mark, may_break
from .public_check import check
from .scalars import Scalar, call, inline, is_single
from .trace import Attempt, current, position

# A new function or method that makes a Python scalar from tensors goes in these two.
_MAKERS: dict[str, Any] = {
    "item": scalars.item,
    "is_nonzero": scalars.is_nonzero,
    "equal": scalars.equal,
    "allclose": scalars.allclose,
}
_FUNCTIONS = {torch.is_nonzero: "is_nonzero", torch.equal: "equal", torch.allclose: "allclose"}
# A new function that can be written with the forms that are captured already goes here.
_SUBSTITUTES: dict[object, object] = {constraints.is_dependent: substitutes.is_dependent}
# A new checking function goes here, with its branch in `substitutes` and its error's type.
_CHECKS: dict[Any, tuple[Any, ...]] = {
    torch._assert: (substitutes.assert_,),
    torch._check: (substitutes.check_with, RuntimeError),
    torch._check_index: (substitutes.check_with, IndexError),
    torch._check_value: (substitutes.check_with, ValueError),
    torch._check_type: (substitutes.check_with, TypeError),
    torch._check_not_implemented: (substitutes.check_with, NotImplementedError),
    torch._check_with: (substitutes.check_with,),
    torch._check_tensor_all: (substitutes.check_all_with, RuntimeError),
    torch._check_tensor_all_with: (substitutes.check_all_with,),
}


def call_function(
    original: Function, tx: Translator, callee: VariableTracker, args: Any, kwargs: Any
) -> None:
    trace = current()
    if trace.is_enabled and is_call(tx.current_instruction.opname):
        trace.frame(tx).visits[position(tx)] += 1
    owner, name, function = _parts(callee.realize())
    trace.effects.drops_log |= type(callee.realize()) is DebuggingVariable and tx is not trace.root
    if trace.departs and issubclass(type(function), LazyModuleMixin) and may_break(tx):
        trace.stand_aside("tracing would initialize a lazy module, even if the check fails")
    if (result := _special(tx, owner, name, function, args, kwargs)) is not None:
        return tx.push(result)
    if function is torch._assert and not trace.is_enabled:
        return as_in_stock(tx, partial(original, tx, callee, args, kwargs))
    if not trace.skipped_from:
        return original(tx, callee, args, kwargs)
    with skippable.call(tx, callee.realize(), owner, name, function, [args, kwargs]):
        return original(tx, callee, args, kwargs)


def _parts(callee: VariableTracker) -> tuple[Any, str, Any]:
    """A method's object and name, or a function. Which variables hold them varies by release."""
    fields = vars(callee)
    if "obj" in fields:
        in_c = getattr(fields.get("descriptor") or fields.get("value"), "__name__", "")
        return fields["obj"], fields.get("name") or fields.get("method_name") or in_c, None
    return None, "", fields.get("value", fields.get("fn", getattr(type(callee), "_fn", None)))


def _special(
    tx: Translator, owner: Any, name: str, function: Any, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    """The call's result, or None if Dynamo is to trace it."""
    trace = current()
    if function is CHECK:
        return _check(tx, *args)
    if not trace.is_enabled:
        # torch 2.11 can't trace this call. Later releases turn it into the same node.
        is_assert = function is torch._assert and len(args) == 2 and not may_break(tx)
        is_literal = is_assert and is_single(args[0]) and args[1].is_python_constant()
        return _assert_async(tx, *args, is_statement=True) if is_literal else None
    if (name in _MAKERS or name == "tolist") and owner.is_tensor():
        return _from_tensor(tx, name, [owner, *args], kwargs)
    if not issubclass(type(function), (types.FunctionType, types.BuiltinFunctionType, type)):
        return None
    if function in _FUNCTIONS and args:
        return _from_tensor(tx, _FUNCTIONS[function], args, kwargs)
    if function in scalars.FUNCTIONS and len(args) == 1 and not kwargs:
        scalar = args[0]
        if type(scalar) is not Scalar and function is not abs and _is_tensor(scalar):
            scalar = _from_tensor(tx, "item", args, {})
        return scalars.FUNCTIONS[function](tx, scalar) if type(scalar) is Scalar else None
    if function in _SUBSTITUTES:
        return inline(tx, _SUBSTITUTES[function], args, kwargs)
    if function is getattr and tx.f_code is Distribution.__init__.__code__:
        return _lazy_property(*args)
    if function is torch._assert_async and trace.assumptions and args and not kwargs:
        return _assert_async(tx, *args, is_statement=False)
    is_users = function is torch._assert_async and tx.f_code is not check.__code__
    if is_users and trace.is_exporting and args and not kwargs:
        return call(tx, torch.ops.aten._assert_async, *args)  # See `ASYNC`.
    if function in _CHECKS:
        return _as_branch(tx, function, args, kwargs)
    return None


def _lazy_property(owner: Any, name: Any) -> Any:
    """A distribution's validation reads these from its class, and Dynamo's guard on that fails."""
    found = inspect.getattr_static(getattr(owner, "value", None), name.as_python_constant(), None)
    is_lazy = isinstance(owner, UserDefinedClassVariable) and isinstance(found, lazy_property)
    return UserDefinedObjectVariable(copy.copy(found)) if is_lazy else None


def _is_tensor(variable: Any) -> bool:
    """Without realizing a lazy variable, which would add a guard."""
    if variable.is_realized():
        return variable.is_tensor()
    return hasattr(variable._cache, "source") and isinstance(variable.peek_value(), torch.Tensor)


def _from_tensor(tx: Translator, name: str, args: list[Any], kwargs: dict[str, object]) -> Any:
    if not args[0].is_tensor():
        return None
    attempt, items, node = Attempt(tx), current().items, args[0].as_proxy().node
    is_item = name not in ("equal", "allclose")
    fits = not is_item or (is_single(args[0]) and items.get(node, attempt) is not None)
    if name in _MAKERS and fits and attempt.begin(tx):
        if is_item:
            items[node] = attempt
        with attempt.trying():
            return _MAKERS[name](tx, attempt, *args, **kwargs)
    # If one `.item()` of a tensor is left to stock, all are, so that it learns the value's range.
    if is_item and (earlier := items.get(node)):
        earlier.give_up()
    items[node] = None
    return None


def _as_branch(tx: Translator, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    substitute, *bound = _CHECKS[function]
    args = [*(SourcelessBuilder.create(tx, value) for value in bound), *args]
    at, keyword = (0, "condition") if substitute is substitutes.assert_ else (1, "cond")
    condition = args[at] if len(args) > at else kwargs.get(keyword)
    if condition is None:
        return None
    if substitute is substitutes.check_with:
        # An exported program keeps torch's own form, from which its readers learn an int's range.
        fits = type(condition) is Scalar and condition.kind is bool
        fits = fits and not (current().is_exporting and condition.attempt.is_integer)
    elif substitute is substitutes.check_all_with:
        fits = condition.is_tensor() and scalars.example(condition).dtype == torch.bool
    else:
        # Stock fails to compile a call whose condition is symbolic and false for this input.
        fits = type(condition) is Scalar or condition.is_tensor() or _is_false_symbol(condition)
    if not fits:
        return None
    return inline(tx, substitute, [SourcelessBuilder.create(tx, _default_message()), *args], kwargs)


def _is_false_symbol(condition: VariableTracker) -> bool:
    node = condition.sym_num.node if isinstance(condition, SymNodeVariable) else None
    return node is not None and node.hint is not None and not node.hint


@cache
def _default_message() -> str:
    try:
        torch._check(False)
    except RuntimeError as error:
        return str(error)
    raise AssertionError("torch._check(False) did not raise")


def _check(tx: Translator, *args: Any) -> VariableTracker:
    if (result := add_call(tx, CHECK, *args)) is None:
        symbolic_convert.unimplemented(
            gb_type="check() that only eager can run",
            context=str(args[0]),
            explanation="The graph could not raise its error as eager does.",
            hints=["Move any `try` around it outside the compiled function."],
        )
    return result


def _assert_async(
    tx: Translator, condition: VariableTracker, *message: object, is_statement: bool
) -> Any:
    result = call(tx, torch._assert_async, assumed(tx, condition), *message)
    node = next(iter(reversed(tx.output.graph.nodes)))
    current().conditional.add(node)
    if is_statement:
        mark(tx, node, args=node.args[1:])
    return result
