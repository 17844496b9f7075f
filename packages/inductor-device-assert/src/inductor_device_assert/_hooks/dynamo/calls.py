"""Calls that make a Python scalar from a tensor, and calls that are checks."""

from __future__ import annotations

import copy
import functools
import inspect
import types
from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.variables import (
    UserDefinedClassVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import SourcelessBuilder
from torch.distributions import Distribution
from torch.distributions.utils import lazy_property

from ..._capture import branching
from ..ops import ASSUMES, CHECK
from ..patches import Function, Patches
from . import scalars
from .capture import assumed, assumptions
from .catching import may_catch
from .scalars import Scalar, call, is_single
from .speculation import Attempt, is_enabled, is_exporting, may_reach_check

_MAKERS: dict[str, Any] = {
    "item": scalars.item,
    "is_nonzero": scalars.is_nonzero,
    "equal": scalars.equal,
    "allclose": scalars.allclose,
}
_FUNCTIONS = {torch.is_nonzero: "is_nonzero", torch.equal: "equal", torch.allclose: "allclose"}
_CHECKS: dict[Any, tuple[Any, ...]] = {
    torch._assert: (branching.assert_,),
    torch._check: (branching.check_with, RuntimeError),
    torch._check_index: (branching.check_with, IndexError),
    torch._check_value: (branching.check_with, ValueError),
    torch._check_type: (branching.check_with, TypeError),
    torch._check_not_implemented: (branching.check_with, NotImplementedError),
    torch._check_with: (branching.check_with,),
    torch._check_tensor_all: (branching.check_all_with, RuntimeError),
    torch._check_tensor_all_with: (branching.check_all_with,),
}


def apply(patches: Patches) -> None:
    patches.wrap(symbolic_convert.InstructionTranslatorBase, "call_function", _call_function)


def _call_function(original: Function, tx: Any, callee: Any, args: Any, kwargs: Any) -> None:
    result = _special(tx, callee.realize(), args, kwargs)
    return original(tx, callee, args, kwargs) if result is None else tx.push(result)


def _special(tx: Any, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    fields = vars(callee)
    if "obj" in fields:
        name = fields.get("name") or fields.get("method_name")
        if (name in _MAKERS or name == "tolist") and callee.obj.is_tensor():
            return _from_tensor(tx, name, [callee.obj, *args], kwargs)
        return None
    function = fields.get("value", fields.get("fn", getattr(type(callee), "_fn", None)))
    if function is CHECK:
        return _check(tx, *args)
    if not issubclass(type(function), (types.FunctionType, types.BuiltinFunctionType, type)):
        return None
    if function in _FUNCTIONS and args:
        return _from_tensor(tx, _FUNCTIONS[function], args, kwargs)
    if function in scalars.FUNCTIONS and len(args) == 1 and not kwargs:
        scalar = args[0]
        if type(scalar) is not Scalar and function is not abs and _is_tensor(scalar):
            scalar = _from_tensor(tx, "item", args, {})
        return scalars.FUNCTIONS[function](tx, scalar) if type(scalar) is Scalar else None
    if function is torch.distributions.constraints.is_dependent and is_enabled(tx):
        return _inline(tx, branching.is_dependent, args, kwargs)
    if function is getattr and tx.f_code is Distribution.__init__.__code__:
        return _lazy_property(*args)
    if function is torch._assert_async and assumptions(tx) and not kwargs:
        return _assuming(tx, function, *args)
    if function in _CHECKS:
        return _as_branch(tx, function, args, kwargs)
    return None


def _lazy_property(owner: Any, name: Any) -> Any:
    """A distribution's validation reads these from its class, and Dynamo's guard on that fails."""
    found = inspect.getattr_static(getattr(owner, "value", None), name.as_python_constant(), None)
    is_lazy = isinstance(owner, UserDefinedClassVariable) and isinstance(found, lazy_property)
    return UserDefinedObjectVariable(copy.copy(found)) if is_lazy else None


def _inline(tx: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return tx.inline_user_function_return(UserFunctionVariable(function), args, kwargs)


def _is_tensor(variable: Any) -> bool:
    """Without realizing a lazy variable, which would add a guard."""
    if variable.is_realized():
        return variable.is_tensor()
    return hasattr(variable._cache, "source") and isinstance(variable.peek_value(), torch.Tensor)


def _from_tensor(tx: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if not (is_enabled(tx) and args[0].is_tensor()):
        return None
    attempt, meta = Attempt(tx), args[0].as_proxy().node.meta
    is_item = name not in ("equal", "allclose")
    fits = not is_item or (is_single(args[0]) and "read_by_python" not in meta)
    if name in _MAKERS and fits and attempt.is_open and may_reach_check(tx):
        if is_item:
            meta["scalar_attempt"] = attempt
        with attempt.trying():
            return _MAKERS[name](tx, attempt, *args, **kwargs)
    # Stock learns from a check on `t.item()` what a later `t.item()` can be, and may need to.
    if is_item and "scalar_attempt" in meta:
        meta["scalar_attempt"].give_up()
    meta["read_by_python"] = True
    return None


def _as_branch(tx: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    stand_in, *bound = _CHECKS[function]
    args = [*(SourcelessBuilder.create(tx, value) for value in bound), *args]
    position = 0 if stand_in is branching.assert_ else 1
    condition = args[position] if len(args) > position else None
    if condition is None:
        return None
    if stand_in is branching.check_with:
        # An exported program keeps torch's own form, from which its readers learn an int's range.
        fits = type(condition) is Scalar and condition.kind is bool
        fits = fits and not (is_exporting(tx) and condition.attempt.is_integer)
    elif stand_in is branching.check_all_with:
        fits = condition.is_tensor() and scalars.example(condition).dtype == torch.bool
    else:
        fits = type(condition) is Scalar or condition.is_tensor()
    if not (fits and (is_enabled(tx) or stand_in is branching.assert_)):
        return None
    return _inline(tx, stand_in, [SourcelessBuilder.create(tx, _default_message()), *args], kwargs)


@functools.cache
def _default_message() -> str:
    try:
        torch._check(False)
    except RuntimeError as error:
        return str(error)
    raise AssertionError("torch._check(False) did not raise")


def _check(tx: Any, condition: Any, *rest: Any) -> VariableTracker:
    if may_catch(tx, tx.current_instruction, AssertionError, RuntimeError):
        symbolic_convert.unimplemented(
            gb_type="check() that only eager can run",
            context=str(condition),
            explanation="A handler in the compiled function could catch the error.",
            hints=["Move the `try` outside the compiled function."],
        )
    return _assuming(tx, CHECK, condition, *rest)


def _assuming(tx: Any, op: Any, condition: Any, *rest: Any) -> VariableTracker:
    result = call(tx, op, assumed(tx, condition), *rest)
    next(node for node in reversed(tx.output.graph.nodes) if node.target is op).meta[ASSUMES] = True
    return result
