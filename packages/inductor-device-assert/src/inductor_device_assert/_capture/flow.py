"""Where a function's bytecode can go: the questions that turn a branch into a check.

An *arm* is the code on one side of a branch. Instructions are Dynamo's, so a jump's `target` is
another instruction. A position is an index into the list of instructions.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Hashable, Sequence
from functools import cached_property

from torch._dynamo.bytecode_transformation import Instruction

IS_KNOWN_PYTHON = sys.version_info < (3, 15)
"""Each Python changes what its opcodes mean. On a newer one, every branch is left to torch."""

_PADDING = {"NOP", "NOT_TAKEN", "EXTENDED_ARG"}
_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_RETURNS = {"RETURN_VALUE", "RETURN_CONST"}
_LEAVES = _RETURNS | {"YIELD_VALUE", "SEND", "RERAISE"}
_DROPS = ("POP_TOP", "POP_ITER")
_STATEMENTS = ("STORE_", "DELETE_", "IMPORT_", "FOR_ITER", "BEFORE_", "LOAD_SPECIAL", "POP_EXCEPT")
_CHECKS = ("_assert", "_check", "check")


class Flow:
    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self.instructions = instructions
        self._positions = {id(instruction): at for at, instruction in enumerate(instructions)}
        raises = [at for at, i in enumerate(instructions) if i.opname == "RAISE_VARARGS"]
        self.last_check = (
            len(instructions) if any(map(_names_check, instructions)) else max(raises, default=-1)
        )
        """The last position from which a `raise` or a call such as `torch._check` may follow."""

    def position(self, instruction: Instruction | None) -> int:
        return self._positions[id(instruction)]

    def successors(self, at: int) -> list[int]:
        """The next positions, not counting exception handlers. A branch's target is last."""
        instruction = self.instructions[at]
        if instruction.opname in (*_RETURNS, "RAISE_VARARGS", "RERAISE"):
            return []
        following = [] if instruction.opname in _JUMPS else [at + 1]
        return following + ([self.position(instruction.target)] if instruction.target else [])

    def arms(self, branch: int) -> dict[bool, int]:
        """Where a branch goes, by the truth of its condition."""
        jumps_if = "IF_TRUE" in self.instructions[branch].opname
        return dict(zip((not jumps_if, jumps_if), self.successors(branch), strict=True))

    def keeps_value(self, branch: int) -> bool:
        """Whether the condition may be the expression's value, as in `x = a or b`."""
        before = [i.opname for i in self.instructions[branch - 2 : branch] if i.opname != "TO_BOOL"]
        return self.instructions[branch].opname.endswith("OR_POP") or before[-1:] == ["COPY"]

    def skips_builtin(self, at: int) -> bool:
        """Whether this is Python 3.14's choice between a loop and a call of `all` or `any`."""
        names = [instruction.opname for instruction in self.instructions[max(at - 2, 0) : at]]
        return names == ["LOAD_COMMON_CONSTANT", "IS_OP"]

    def settle(self, at: int, also: Sequence[str] = ()) -> int:
        """Follow jumps, to the first instruction that does something."""
        for _ in self.instructions:
            if (name := self.instructions[at].opname) not in (*_PADDING, *_JUMPS, *also):
                break
            at = self.successors(at)[0] if name in _JUMPS else at + 1
        return at

    def raising_arm(self, at: int) -> list[int] | None:
        """If every path from here ends in `raise`: the code on those paths, with its start first.

        The code needs nothing from the stack, so it can be run as a function of its own.
        """
        start = self.settle(at, also=_DROPS)
        depths, unvisited, raises = {start: 0}, [start], False
        while unvisited:
            at = unvisited.pop()
            instruction, depth = self.instructions[at], depths[at]
            name, arg = instruction.opname, _arg(instruction)
            if name in _LEAVES or name in ("STORE_DEREF", "DELETE_DEREF"):
                return None
            if not set(self.handlers(at)) <= set(self.handlers(start)):  # It has its own `try`.
                return None
            if name in ("COPY", "SWAP", "RAISE_VARARGS") and not 0 < (arg or 0) <= depth:
                return None
            raises |= name == "RAISE_VARARGS"
            for following in self.successors(at):
                jumps = instruction.target is self.instructions[following]
                if (after := depth + dis.stack_effect(instruction.opcode, arg, jump=jumps)) < 0:
                    return None
                if following not in depths:
                    depths[following] = after
                    unvisited.append(following)
        return [start, *sorted(depths.keys() - {start})] if raises else None

    def raising_arms(self, branch: int) -> dict[bool, list[int]]:
        """Those of a branch's arms that can only raise, by the truth that leads to them."""
        arms = {value: self.raising_arm(start) for value, start in self.arms(branch).items()}
        return {value: arm for value, arm in arms.items() if arm}

    def is_plain_assert(self, branch: int) -> bool:
        """Whether this ends an `assert` whose message is a literal, or that has none.

        That is the form that stock Dynamo captures.
        """
        following = self.instructions[branch + 1 : branch + 7]
        first, *rest = [i for i in following if i.opname not in (*_PADDING, "PRECALL")]
        names = ["LOAD_CONST" if i.opname == "LOAD_SMALL_INT" else i.opname for i in rest]
        ends = names[:1] == ["RAISE_VARARGS"] or names[:3] == [
            "LOAD_CONST",
            "CALL",
            "RAISE_VARARGS",
        ]
        return "IF_TRUE" in self.instructions[branch].opname and starts_assert(first) and ends

    def returned_bool(self, at: int) -> bool | None:
        """The constant, if the code here is `return True` or `return False`."""
        at = self.settle(at, also=_DROPS)
        first, *second = self.instructions[at : at + 2]
        is_load = first.opname == "LOAD_CONST" and second[0].opname == "RETURN_VALUE"
        returns = is_load or first.opname == "RETURN_CONST"
        return first.argval if returns and isinstance(first.argval, bool) else None

    def place(self, at: int) -> Hashable:
        """Equal for positions from which the same thing happens. Python duplicates short exits."""
        start = at = self.settle(at)
        tail: list[Hashable] = []
        while len(tail) < 12 and len(following := self.successors(at)) < 2:
            instruction = self.instructions[at]
            tail.append((instruction.opname, id(instruction.argval), _arg(instruction)))
            if instruction.opname in _RETURNS:
                return tuple(tail)
            if not following:
                break
            at = self.settle(following[0])
        return start

    def join(self, branch: int) -> Hashable | None:
        """The place where a branch's arms meet again, if they only evaluate or raise until then."""
        heads: dict[Hashable, int] = {}
        arrived = self.successors(branch)
        while True:
            for at in map(self.settle, arrived):
                if self.raising_arm(at) is None:
                    heads.setdefault(self.place(at), at)
            if len(heads) < 2:
                return next(iter(heads), None)
            # Expressions are laid out in order, so the earliest head is not yet the join.
            place = min(heads, key=lambda place: (heads[place] <= branch, heads[place]))
            at = heads.pop(place)
            name = self.instructions[at].opname
            if at <= branch or name in _LEAVES or name.startswith(_STATEMENTS):
                return None
            arrived = self.successors(at)[self.skips_builtin(at) :]

    def between(self, start: int, end: Hashable) -> set[int]:
        """The positions on the way from `start` to a place."""
        found, unvisited = set(), [start]
        while unvisited:
            if (at := unvisited.pop()) not in found and self.place(at) != end:
                found.add(at)
                unvisited += self.successors(at)
        return found

    def past(self, line: int) -> set[int]:
        """The positions, outside exception handlers, from which the line can't be reached."""
        before: dict[int, list[int]] = {}
        for at, instruction in enumerate(self.instructions):
            entry = instruction.exn_tab_entry
            for following in [
                *self.successors(at),
                *([self.position(entry.target)] if entry else []),
            ]:
                before.setdefault(following, []).append(at)
        found = self.between(0, None)
        unvisited = [at for at, i in enumerate(self.instructions) if line_of(i) == line]
        while unvisited:
            found.discard(at := unvisited.pop())
            unvisited += before.pop(at, [])
        return found

    def handlers(self, at: int) -> list[int]:
        """Where each `except`, `finally` and `with` around a position starts, innermost first."""
        entry, seen, starts = self.instructions[at].exn_tab_entry, set(), []
        while entry is not None and (start := self.position(entry.target)) not in seen:
            seen.add(start)
            if entry.target.opname == "PUSH_EXC_INFO":
                starts.append(start + 1)
            entry = entry.target.exn_tab_entry
        return starts

    def only_raises(self, handler: int) -> bool:
        """Whether a `finally` block has no `return`, `break` or `continue` that ends the error."""
        names = {self.instructions[at].opname for at in self.between(handler, None)}
        return names.isdisjoint([*_RETURNS, "POP_EXCEPT"])

    @cached_property
    def landmarks(self) -> list[int]:
        """The branches and calls. Dynamo rewrites other instructions, but neither adds nor drops
        one of these."""
        names = (instruction.opname for instruction in self.instructions)
        return [at for at, name in enumerate(names) if "_IF_" in name or is_call(name)]


def is_branch(opname: str) -> bool:
    return "JUMP" in opname and ("IF_TRUE" in opname or "IF_FALSE" in opname)


def is_call(opname: str) -> bool:
    return opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX")


def line_of(instruction: Instruction) -> int:
    return (instruction.positions and instruction.positions.lineno) or 0


def starts_assert(instruction: Instruction) -> bool:
    name = instruction.opname
    return name == "LOAD_ASSERTION_ERROR" or (name, instruction.arg) == ("LOAD_COMMON_CONSTANT", 0)


def _arg(instruction: Instruction) -> int | None:
    return (instruction.arg or 0) if instruction.opcode >= dis.HAVE_ARGUMENT else None


def _names_check(instruction: Instruction) -> bool:
    name = instruction.argval if instruction.opname != "LOAD_CONST" else None
    return isinstance(name, str) and (name in _CHECKS or name.startswith("_check_"))
