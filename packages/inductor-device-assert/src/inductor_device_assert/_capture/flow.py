"""Where can a function's bytecode go from here? The questions that turn a branch into a check.

Instructions are Dynamo's: a jump's `target` is another instruction. Positions are list indices.
"""

from __future__ import annotations

import dis
from collections.abc import Hashable, Sequence
from typing import Any

_PADDING = {"NOP", "NOT_TAKEN", "EXTENDED_ARG"}
_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_RETURNS = {"RETURN_VALUE", "RETURN_CONST"}
_LEAVES = _RETURNS | {"YIELD_VALUE", "SEND", "RERAISE"}
_STATEMENTS = ("STORE_", "DELETE_", "IMPORT_", "FOR_ITER", "BEFORE_", "POP_EXCEPT")
_CHECKS = ("_assert", "_check", "check")


class Flow:
    def __init__(self, instructions: Sequence[Any]) -> None:
        self.instructions = instructions
        self._positions = {id(instruction): at for at, instruction in enumerate(instructions)}
        raises = [at for at, i in enumerate(instructions) if i.opname == "RAISE_VARARGS"]
        self.last_check = (
            len(instructions) if any(map(_names_check, instructions)) else max(raises, default=-1)
        )
        """The last position from which a `raise` or a call such as `torch._check` may follow."""

    def position(self, instruction: Any) -> int:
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
        start = self.settle(at, also=["POP_TOP"])
        depths, unvisited, raises = {start: 0}, [start], False
        while unvisited:
            at = unvisited.pop()
            instruction, depth = self.instructions[at], depths[at]
            name = instruction.opname
            if name in _LEAVES or name in ("STORE_DEREF", "DELETE_DEREF"):
                return None
            if name in ("COPY", "SWAP", "RAISE_VARARGS") and not 0 < instruction.arg <= depth:
                return None
            raises |= name == "RAISE_VARARGS"
            for following in self.successors(at):
                jumps = instruction.target is self.instructions[following]
                after = depth + dis.stack_effect(instruction.opcode, _arg(instruction), jump=jumps)
                if after < 0:
                    return None
                if following not in depths:
                    depths[following] = after
                    unvisited.append(following)
        return [start, *sorted(depths.keys() - {start})] if raises else None

    def raising_arms(self, branch: int) -> dict[bool, list[int]]:
        """Those of a branch's arms that can only raise, by the truth that leads to them."""
        arms = {value: self.raising_arm(start) for value, start in self.arms(branch).items()}
        return {value: arm for value, arm in arms.items() if arm}

    def is_plain_assert(self, arm: Sequence[int]) -> bool:
        """Whether a raising arm is that of an `assert` with a literal message, or none."""
        plain = {"LOAD_ASSERTION_ERROR", "LOAD_CONST", "PRECALL", "CALL", "RAISE_VARARGS"}
        names = {self.instructions[at].opname for at in arm}
        return "LOAD_ASSERTION_ERROR" in names and names <= plain | _PADDING

    def returned_bool(self, at: int) -> bool | None:
        """The constant, if the code here is `return True` or `return False`."""
        at = self.settle(at, also=["POP_TOP"])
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
            arrived = self.successors(at)

    def between(self, start: int, end: Hashable) -> set[int]:
        """The positions on the way from `start` to a place."""
        found, unvisited = set(), [start]
        while unvisited:
            if (at := unvisited.pop()) not in found and self.place(at) != end:
                found.add(at)
                unvisited += self.successors(at)
        return found

    def only_checks(self, positions: set[int]) -> bool:
        """Whether the code can raise, and short of that calls nothing for its effect alone."""
        names = {at: self.instructions[at].opname for at in positions}
        discards = [
            at for at in positions if names[at] == "POP_TOP" and "CALL" in names.get(at - 1, "")
        ]
        return "RAISE_VARARGS" in names.values() and all(map(self.raising_arm, discards))

    def only_raises(self, handler: int) -> bool:
        """Whether a `finally` block has no `return`, `break` or `continue` that ends the error."""
        names = {self.instructions[at].opname for at in self.between(handler, None)}
        return names.isdisjoint([*_RETURNS, "POP_EXCEPT"])


def is_branch(opname: str) -> bool:
    return "JUMP" in opname and ("IF_TRUE" in opname or "IF_FALSE" in opname)


def _arg(instruction: Any) -> int | None:
    return (instruction.arg or 0) if instruction.opcode >= dis.HAVE_ARGUMENT else None


def _names_check(instruction: Any) -> bool:
    name = instruction.argval if instruction.opname != "LOAD_CONST" else None
    return isinstance(name, str) and (name in _CHECKS or name.startswith("_check_"))
