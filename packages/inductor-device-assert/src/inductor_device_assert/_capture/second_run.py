"""After a check has failed, run its frame again in plain Python, up to that check.

The failed graph changed nothing, so this run makes eager's changes, raises eager's exception, and
runs eager's `finally` and `__exit__`. It draws other random numbers and rounds differently, so the
check might pass this time. A trace function then raises at that spot, and nothing after it runs.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

from .arm import Arm
from .frames import flow_of, position

_PASSED = "  The check failed in compiled code, and passed in the eager run that built this error."


@dataclass(frozen=True)
class Spot:
    """One of the times that Python reaches a branch or a call."""

    code: CodeType
    landmark: int
    """Its number among `Flow.landmarks`."""
    visit: int
    arm: Arm | None
    """The code that raises, if it is in the same frame."""


def argument_names(code: CodeType) -> tuple[str, ...]:
    stars = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + stars]


def bind(code: CodeType, scope: dict[str, Any], values: Sequence[Any]) -> Callable[[], Any]:
    """The call that began a frame, from the values of its `argument_names` and then its closure."""
    names = argument_names(code)
    closure: tuple[CellType, ...] = tuple(values[len(names) :])
    positional, named = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    args = [*values[:positional], *(values[named] if code.co_flags & inspect.CO_VARARGS else ())]
    kwargs = dict(zip(names[positional:named], values[positional:named], strict=True))
    kwargs |= values[len(names) - 1] if code.co_flags & inspect.CO_VARKEYWORDS else {}
    return lambda: FunctionType(code, scope, closure=closure)(*args, **kwargs)


class Tripwire:
    """Inside this block, the code at the spot raises. If it does not do so itself, the spot's arm
    is run, or failing that the error from `substitute` is raised."""

    def __init__(self, spot: Spot, substitute: Callable[[], BaseException]) -> None:
        self.has_raised = False
        self._spot, self._substitute = spot, substitute
        self._visits = 0
        self._last: tuple[int, int] | None = None
        self._frame: int | None = None
        flow = flow_of(spot.code)
        self._start = start = flow.landmarks[spot.landmark]
        is_branch = flow.instructions[start].target is not None
        self._inside = flow.between(start, flow.join(start)) | {start} if is_branch else {start}
        # An error has to start where the same handlers see it. If the check ends a `try` block,
        # that is before the branch. Python 3.13 and later leave the branch itself uncovered.
        around = max(map(flow.handlers, self._inside), key=len)
        after = {at for inner in self._inside for at in flow.successors(inner)} - self._inside
        if any(flow.handlers(at) != around for at in after):
            self._inside = set()
            self._start = next(at for at in range(start, -1, -1) if flow.handlers(at) == around)

    def __enter__(self) -> None:
        self._outer = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reads this when tracing starts.
        sys.settrace(self._on_call)

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._outer)

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if frame.f_code is not self._spot.code or self.has_raised:
            return None
        frame.f_trace = self._on_step  # Python 3.13 enables opcode events only if this is set.
        frame.f_trace_opcodes = True
        return self._on_step

    def _on_step(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "exception" and id(frame) == self._frame:
            self.has_raised = True
        if event != "opcode" or self.has_raised:
            return self._on_step
        at = position(frame)
        if at == self._start and self._last != (id(frame), at):  # A prefix has its own event.
            self._visits += 1
            if self._visits == self._spot.visit:
                self._frame = id(frame)
        self._last = id(frame), at
        if id(frame) == self._frame and at not in self._inside:
            self.has_raised = True
            try:
                if self._spot.arm:
                    self._spot.arm.run(frame.f_locals, frame.f_globals)
                raise self._substitute()
            except BaseException as error:
                if self._inside:
                    vars(error).setdefault("__notes__", []).append(_PASSED)
                raise
        return self._on_step
