"""Dynamo: turn an `assert` on a tensor into a graph node that remembers it was a statement."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch._dynamo import config, symbolic_convert
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .catching import may_catch
from .patches import Function, Patches

STATEMENT = "assert_statement"
"""The `node.meta` key that holds the arguments of eager's `AssertionError`."""

_BRANCHES = [
    opcode
    for opcode, name in enumerate(dis.opname[:256])
    if name.startswith("POP_JUMP") and name.endswith(("IF_TRUE", "IF_FALSE"))
]
_PADDING = {"NOP", "NOT_TAKEN", "EXTENDED_ARG"}


def apply(patches: Patches) -> None:
    for translator in _subclasses(symbolic_convert.InstructionTranslatorBase):
        for opcode in _BRANCHES:
            patches.wrap_item(translator.dispatch_table, opcode, _branch)
    patches.wrap_item(TorchInGraphFunctionVariable._get_handlers(), torch._assert, _torch_assert)
    _assert_bodies()
    # A backend may run AOTAutograd itself before it calls Inductor.
    torch.fx.proxy._COPY_META_FIELDS.append(STATEMENT)
    patches.on_undo(lambda: torch.fx.proxy._COPY_META_FIELDS.remove(STATEMENT))


def _subclasses(cls: Any) -> Iterator[Any]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _subclasses(subclass)


def _branch(original: Function, tx: Any, jump: Any) -> None:
    condition = tx.stack[-1]
    if not config.rewrite_assert_with_torch_assert or tx.export:
        return original(tx, jump)
    fallthrough = _assert_args(tx, tx.instruction_pointer)
    args = _assert_args(tx, tx.indexof[jump.target]) if fallthrough is None else fallthrough
    if args is None or not condition.is_tensor():
        return original(tx, jump)

    fails_if_true = jump.opname.endswith("IF_TRUE") == (fallthrough is None)
    stock_captures = fallthrough is not None and not fails_if_true
    # Other backends would fail as `_assert_async` does, which is worse than a graph break.
    if not (stock_captures or _is_inductor(tx.output.compiler_fn)):
        return original(tx, jump)
    if not _can_capture(tx, condition):
        with config.patch(rewrite_assert_with_torch_assert=False):
            return original(tx, jump)

    tx.pop()
    if fails_if_true:
        negation = tx.output.create_proxy(
            "call_function", torch.logical_not, (condition.as_proxy(),), {}
        )
        condition = wrap_fx_proxy(tx, negation)
    _add_assert(tx, condition, args)
    if fallthrough is not None:
        tx.jump(jump)


def _torch_assert(original: Function, variable: Any, tx: Any, condition: Any, message: Any) -> Any:
    if tx.export or not (condition.is_tensor() and message.is_python_constant()):
        return original(variable, tx, condition, message)
    if not _can_capture(tx, condition):
        symbolic_convert.unimplemented(
            gb_type="torch._assert that only eager can run",
            context=str(condition),
            explanation="The condition is not a single value, or a handler could catch the error.",
            hints=[],
        )
    _add_assert(tx, condition, (message.as_python_constant(),))
    return symbolic_convert.ConstantVariable.create(None)


def _add_assert(tx: Any, condition: Any, args: tuple[Any, ...]) -> None:
    message = str(args[0]) if args else "assertion error"
    proxy = tx.output.create_proxy(
        "call_function", torch._assert_async, (condition.as_proxy(), message), {}
    )
    meta, code = proxy.node.meta, tx.f_code
    meta[STATEMENT] = args
    if code.co_filename == "<string>":  # Dynamo leaves `exec` and `python -c` out of its traces.
        frame = f'  File "<string>", line {tx.lineno}, in {code.co_name}\n'
        meta["stack_trace"] = (meta.get("stack_trace") or "") + frame


def _can_capture(tx: Any, condition: Any) -> bool:
    """A graph can't hand an error to a handler inside it, nor call a tensor's truth ambiguous."""
    numel = condition.as_proxy().node.meta["example_value"].numel()
    return statically_known_true(numel == 1) and not may_catch(tx)


def _is_inductor(backend: Any) -> bool:
    ddp_optimizer = getattr(backend, "__self__", None)
    backend = getattr(ddp_optimizer, "backend_compile_fn", backend)
    return getattr(backend, "_compiler_name", None) == "inductor"


@functools.cache
def _assert_bodies() -> list[list[str]]:
    """This Python's opcodes for a failed assert, without and with a constant message."""
    sequences = map(symbolic_convert.get_assert_bytecode_sequence, (False, True))
    return [[name for name in sequence if name not in _PADDING] for sequence in sequences]


def _assert_args(tx: Any, start: int) -> tuple[Any, ...] | None:
    """The error's arguments, if the code at `start` is the failing arm of an assert."""
    following = (tx.instructions[i] for i in range(start, len(tx.instructions)))
    arm = list(islice((i for i in following if i.opname not in _PADDING), 8))
    for body in _assert_bodies():
        if [instruction.opname for instruction in arm[: len(body)]] == body:
            return tuple(i.argval for i in arm[: len(body)] if i.opname == "LOAD_CONST")
    return None
