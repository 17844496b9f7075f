"""A branch's raising arm, cut out of its function to be run on its own."""

from __future__ import annotations

import builtins
import copy
import dis
import inspect
from collections.abc import Mapping, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

from torch._dynamo import bytecode_transformation as bytecode
from torch._dynamo.bytecode_transformation import Instruction

from .allowed import only_evaluates
from .flow import Flow, line_of, starts_assert
from .outline import Needs, Outline, StandIns, is_error_class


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
        self.globals = {i.argval for i in body if i.opname == "LOAD_GLOBAL"}
        self.lines = {(code.co_filename, line_of(i)) for i in body}
        self._asserts = any(map(starts_assert, body))
        self._branches = any("_IF_" in i.opname for i in body)
        self._only_evaluates = all(only_evaluates(i.opname) or "RAISE" in i.opname for i in body)
        self._code = self._assemble(code, body, copies[positions[0]])

    def _assemble(self, code: CodeType, body: list[Instruction], start: Instruction) -> CodeType:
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

    def run(self, values: Mapping[str, object], scope: dict[str, object]) -> None:
        """Raise. A variable with no value is one that the arm itself assigns."""
        cells = tuple(CellType(values.get(name)) for name in self.cells)
        FunctionType(self._code, scope, closure=cells)(*map(values.get, self.locals))

    def outline(
        self, make: StandIns, values: dict[str, Any], scope: dict[str, Any], guarded: Any = ()
    ) -> Outline:
        """`values` are stand-ins. `guarded` are those of the real `scope` that can't change."""
        stand_ins = make.scope(scope)
        stand_ins.update(guarded)
        outline = make.outline(lambda: self.run(values, stand_ins), self._only_error_class(scope))
        if not self._only_evaluates:
            outline.needs = Needs.PYTHON
        if self._branches and outline.needs:  # Real values may take a path that stand-ins did not.
            outline.type, outline.needs = self._only_error_class(scope), Needs.PYTHON
        return outline

    def _only_error_class(self, scope: dict[str, Any]) -> type[BaseException] | None:
        named = (scope.get(name, getattr(builtins, name, None)) for name in self.globals)
        classes = set(filter(is_error_class, named)) | (
            {AssertionError} if self._asserts else set()
        )
        return classes.pop() if len(classes) == 1 else None


def _names(argument: object) -> tuple[str, ...]:
    return argument if isinstance(argument, tuple) else (argument,)
