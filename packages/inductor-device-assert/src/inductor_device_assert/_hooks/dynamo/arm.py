"""A branch's raising arm, cut out of its function to be run on its own."""

from __future__ import annotations

import builtins
import copy
import dis
import inspect
from collections.abc import Iterator, Sequence
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from torch._dynamo import bytecode_transformation as bytecode

from ..._capture.flow import Flow
from ..._capture.outline import Outline, StandIns, is_error_class

if TYPE_CHECKING:
    from .variables import Variables


class Arm:
    def __init__(self, code: CodeType, flow: Flow, positions: Sequence[int]) -> None:
        copies = {at: copy.copy(flow.instructions[at]) for at in sorted(positions)}
        for instruction in copies.values():
            instruction.exn_tab_entry = None
            instruction.target = instruction.target and copies[flow.position(instruction.target)]
        body = list(copies.values())
        used = {
            name
            for instruction in body
            if instruction.opcode in (*dis.haslocal, *dis.hasfree)
            for name in _names(instruction.argval)
        }
        self.cells = tuple(sorted(used & {*code.co_cellvars, *code.co_freevars}))
        self.locals = tuple(sorted(used - set(self.cells)))
        self.names = {
            *(i.argval for i in body if i.opcode in dis.hasname),
            *(name for i in body if isinstance(i.argval, CodeType) for name in all_names(i.argval)),
        }
        """The globals and attributes that it mentions."""
        self.globals = {i.argval for i in body if i.opname == "LOAD_GLOBAL"}
        self._asserts = any(i.opname == "LOAD_ASSERTION_ERROR" for i in body)
        self._stores = any(i.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for i in body)
        self._code = self._assemble(code, body, copies[positions[0]])

    def _assemble(self, code: CodeType, body: list[Any], start: Any) -> CodeType:
        """A function of `locals`, with `cells` as its closure."""
        prefix = [
            bytecode.create_instruction("RESUME", arg=0),
            bytecode.create_instruction("JUMP_FORWARD", target=start),
        ]
        if self.cells:
            prefix.insert(0, bytecode.create_instruction("COPY_FREE_VARS", arg=len(self.cells)))
        for instruction in prefix:
            instruction.copy_positions(start)
        keys = bytecode.get_code_keys()
        options = {key: getattr(code, key) for key in keys} | {
            "co_argcount": len(self.locals),
            "co_posonlyargcount": 0,
            "co_kwonlyargcount": 0,
            "co_varnames": self.locals,
            "co_cellvars": (),
            "co_freevars": self.cells,
            "co_flags": inspect.CO_OPTIMIZED | inspect.CO_NEWLOCALS,
        }
        return bytecode.clean_and_assemble_instructions(prefix + body, keys, options)[1]

    def run(self, values: dict[str, Any], scope: dict[str, Any]) -> None:
        """Raise. A variable with no value is one that the arm itself assigns."""
        cells = tuple(CellType(values.get(name)) for name in self.cells)
        FunctionType(self._code, scope, closure=cells)(*map(values.get, self.locals))

    def outline(self, variables: Variables | None, scope: Any, stand_ins: StandIns) -> Outline:
        def run() -> None:
            if variables is None:
                values = {name: stand_ins.unknown() for name in self.locals + self.cells}
                self.run(values, stand_ins.scope(scope))
            else:
                self.run(*variables.stand_ins(stand_ins))

        stand_ins.exact &= not self._stores
        return stand_ins.outline(run, self.only_error_class(scope))

    def only_error_class(self, scope: dict[str, Any]) -> type[BaseException] | None:
        named = (scope.get(name, getattr(builtins, name, None)) for name in self.names)
        classes = set(filter(is_error_class, named))
        if self._asserts:
            classes.add(AssertionError)
        return classes.pop() if len(classes) == 1 else None


def _names(argument: Any) -> tuple[str, ...]:
    return argument if isinstance(argument, tuple) else (argument,)


def all_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from all_names(constant)
