"""Make sure that a second run fails where the graph did, and that nothing after that spot runs.

The second run draws other random numbers and rounds differently, so the check might pass this
time. A trace function then raises in its place.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from .._ir.place import is_library
from .arm import Arm
from .frames import flow_of, outwards, position

_PASSED = "  The check failed in compiled code, and passed in the eager run that built this error."


class Call(NamedTuple):
    """One of the frames on the way to a check. Those of torch are left out."""

    code: CodeType
    entry: int
    """Which of its caller's calls of this code on that line it is, counted from 1."""
    line: int
    """The line from which it calls the next."""


class Spot(NamedTuple):
    """One of the times that the last frame of a path reaches a branch or a call."""

    path: Sequence[Call]
    landmark: int
    """Its number among `Flow.landmarks`."""
    visit: int
    arm: Arm | None
    """The code that raises, if it is in the same frame."""


class Tripwire:
    """If the code at the spot does not raise, this runs its arm, or raises the `substitute`."""

    def __init__(self, spot: Spot, substitute: Callable[[], BaseException]) -> None:
        self.has_raised = False
        self._spot, self._substitute = spot, substitute
        self._frames: list[FrameType] = []
        """Those of the path that have been entered."""
        self._entries = self._visits = 0
        self._previous = -1
        flow = flow_of(spot.path[-1].code)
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
        # Code that asks `is_compiling()` may never come to the spot.
        self._too_late = [
            set() if callee.code.co_flags & inspect.CO_GENERATOR else flow_of(code).past(line)
            for (code, _, line), callee in zip(
                spot.path, [*spot.path[1:], spot.path[0]], strict=True
            )
        ]

    def __enter__(self) -> None:
        self._outer = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reads this when tracing starts.
        sys.settrace(self._on_call)

    def __exit__(self, *_: object) -> None:
        sys.settrace(self._outer)
        self._frames.clear()

    def _on_call(self, frame: FrameType, event: str, _: object) -> Any:
        path, depth = self._spot.path, len(self._frames)
        if frame.f_trace or depth == len(path) or frame.f_code is not path[depth].code:
            return frame.f_trace  # A generator that resumes keeps its own.
        if depth:
            caller = next(
                outer
                for outer in outwards(frame.f_back)
                if outer is self._frames[0] or not is_library(outer.f_code.co_filename)
            )
            if caller is not self._frames[-1] or caller.f_lineno != path[depth - 1].line:
                return None
        self._entries += 1
        frame.f_trace = self._on_step  # Python 3.13 enables opcode events only if this is set.
        if self._entries == path[depth].entry:
            self._frames.append(frame)
            self._entries, frame.f_trace_opcodes = 0, True
        return self._on_step

    def _on_step(self, frame: FrameType, event: str, _: object) -> Any:
        if self.has_raised or frame not in self._frames:
            return self._on_step
        at, depth = position(frame), self._frames.index(frame)
        is_last = depth == len(self._spot.path) - 1
        if is_last and event == "opcode":
            self._visits += at == self._start != self._previous  # A prefix has its own event.
            self._previous = at
        is_at_spot = is_last and self._visits == self._spot.visit
        if event == "exception":
            self.has_raised = is_at_spot
        elif event == "opcode" and (
            at not in self._inside if is_at_spot else at in self._too_late[depth]
        ):
            self.has_raised = True
            try:
                if is_at_spot and self._spot.arm:
                    self._spot.arm.run(frame.f_locals, frame.f_globals)
                raise self._substitute()
            except BaseException as error:
                if self._inside:
                    vars(error).setdefault("__notes__", []).append(_PASSED)
                raise
        return self._on_step
