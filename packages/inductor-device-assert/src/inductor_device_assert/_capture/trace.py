"""What is known during one of Dynamo's traces of a frame, and how to take it all back.

Capture does things that stock Dynamo would not. If one does not work out, the frame is traced
again without it. If the trace or the compile then fails, it is traced again as in stock torch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch._dynamo import config, exc
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.symbolic_convert import ReturnValueOp
from torch._dynamo.variables import VariableTracker
from torch.fx import Node

from .._install import turn_off_if_misfit
from .._install.patches import Function
from .._ir.place import is_library
from .effects import Effects
from .flow import IS_KNOWN_PYTHON, Flow, is_call, line_of

_MAX_RESTARTS = 40
"""Dynamo refuses a frame after 100 restarts, and needs some of its own."""
_NEAR = 200
"""A value may be what a function returns if it is made this many instructions before a `return`."""


class _Restart(exc.RestartAnalysis):
    pass


@dataclass
class _Lessons:
    """What earlier traces of the frame have learnt."""

    given_up: dict[Hashable, str] = field(default_factory=dict)
    """For each instruction whose attempt failed, the reason."""
    stands_aside: str = ""
    """Why the frame is traced as in stock torch, if it is."""
    error: Exception | None = None
    """The error that led to that. If stock fails too, this one says more."""


@dataclass
class Frame:
    """One traced frame. The counts let a second run find the same point, as a `tripwire.Spot`."""

    flow: Flow | None = None
    line: int = 0
    """The line of its caller."""
    entry: int = 1
    entries: Counter[tuple[int, int]] = field(default_factory=Counter)
    """Its calls so far, by line and by the id of the code called."""
    visits: Counter[int] = field(default_factory=Counter)
    """How often it has reached each branch and call."""


class Assumption(NamedTuple):
    """Eager gets here only if the condition of this branch has this truth value."""

    tx: Translator
    position: int
    condition: VariableTracker
    value: bool
    returned: bool | None = None
    """What the function returns otherwise, for `if condition: return False` and the like."""


class Trace:
    def __init__(self, root: Translator) -> None:
        self.root = root
        self._log = root.speculation_log  # This is the only object that outlives a restart.
        self.lessons: _Lessons = vars(self._log).setdefault("assert_lessons", _Lessons())
        backend = root.output.compiler_fn
        splitter = getattr(backend, "__self__", None)  # DDP's optimizer splits the graph.
        name = getattr(getattr(splitter, "backend_compile_fn", backend), "_compiler_name", None)
        self.is_exporting = root.export or torch.compiler.is_exporting()
        self.is_enabled = (
            (name in ("inductor", "inductor_checked") or self.is_exporting)
            and IS_KNOWN_PYTHON
            and config.rewrite_assert_with_torch_assert
            and not self.lessons.stands_aside
        )
        """Other backends would fail as `_assert_async` does, which is worse than a graph break."""
        self.effects = Effects(root, is_split=hasattr(splitter, "backend_compile_fn"))
        self.departs = False
        """Whether anything has been traced that stock would not have."""
        self.lacks_eager = False
        """Whether a check has been traced that plain Python could not run."""
        self.refusal = self.lessons.stands_aside
        """Why the latest branch on a tensor was left to Python."""
        self.assumptions: list[Assumption] = []
        self.skipped_from: list[Attempt] = []
        """The attempts, outermost first, that are tracing code which eager may skip."""
        self.captures: Counter[tuple[int, int]] = Counter()
        """How often each check has been captured, by its code's id and its position."""
        self.conditional: set[Node] = set()
        """The checks that pass wherever eager would not have reached them."""
        self.items: dict[Node, Attempt | None] = {}
        """For each tensor whose `.item()` has been taken: the attempt, or None if Python has it."""
        self.failure_path: Any = None
        """A `FailurePath`, once a check needs one."""
        self._frames: WeakKeyDictionary[Translator, Frame] = WeakKeyDictionary()

    def flow(self, tx: Translator) -> Flow:
        frame = self.frame(tx)
        frame.flow = frame.flow or Flow(tx.instructions)
        return frame.flow

    def frame(self, tx: Translator) -> Frame:
        if (frame := self._frames.get(tx)) is None:
            frame = self._frames[tx] = Frame()
            if caller := caller_of(tx):
                frame.line = line_of(caller.current_instruction)
                entries = self.frame(caller).entries
                entries[frame.line, id(tx.f_code)] += 1
                frame.entry = entries[frame.line, id(tx.f_code)]
        return frame

    def restart(self, reason: str) -> NoReturn:
        self._log.clear()
        raise _Restart(restart_reason=f"inductor-device-assert: {reason}")

    def stand_aside(self, reason: str) -> NoReturn:
        self.lessons.stands_aside = reason
        self.restart(reason)


_current: ContextVar[Trace] = ContextVar("trace")
current = _current.get


def run_frame(original: Function, tx: Translator) -> None:
    """Dynamo compiles the graph before this returns."""
    token = _current.set(trace := Trace(tx))
    try:
        original(tx)
    except exc.RestartAnalysis:
        raise
    except Exception as error:
        if trace.refusal and isinstance(error, (exc.Unsupported, exc.UserError)):
            why = f"inductor-device-assert can't keep this check in the graph: {trace.refusal}."
            error.args = (f"{error.args[0]}\n\n  {why}", *error.args[1:])
        if turn_off_if_misfit(error):
            trace.stand_aside("it does not fit this torch")
        # Eager never reaches the code after a check that fails, so that code need not compile.
        if trace.departs:
            trace.lessons.error = error if tx.one_graph else None
            trace.stand_aside("the code after it does not compile")
        if trace.lessons.error is None:
            raise
        raise trace.lessons.error from trace.lessons.error.__cause__
    finally:
        _current.reset(token)


def position(tx: Translator) -> int:
    """That of the instruction being traced."""
    return tx.indexof[tx.current_instruction]


def outwards(tx: Translator | None) -> Iterator[Translator]:
    while tx is not None:
        yield tx
        tx = tx.parent


def caller_of(tx: Translator) -> Translator | None:
    """The nearest frame around it that is the user's, or else the root."""
    frames = outwards(tx.parent)
    return next((x for x in frames if not (x.parent and is_library(x.f_code.co_filename))), None)


def _may_reach_check(innermost: Translator) -> bool:
    """Whether a value made here might decide a check. Trying in vain costs a second trace."""
    for tx in outwards(innermost):
        at = position(tx)
        soon = [instruction.opname for instruction in tx.instructions[at + 1 : at + _NEAR]]
        statement = takewhile(lambda name: not name.startswith(("STORE_", "RETURN_")), soon)
        # A call whose result is dropped may be a helper such as `require(ok, message)`.
        is_argument = any(is_call(a) and b == "POP_TOP" for a, b in pairwise(statement))
        if is_argument or current().flow(tx).last_check >= at:
            return True
        if "RETURN_VALUE" not in soon and "YIELD_VALUE" not in soon:
            break
    return False


class Attempt:
    """One instruction's attempt to stay in the graph. Once given up, it is not made again.

    `TORCH_LOGS=dynamo` shows why, as the reason for a restart.
    """

    def __init__(self, tx: Translator) -> None:
        self.tx = tx
        self._trace = current()
        self._key = tx.f_code, position(tx)
        self.is_integer = False
        """Whether it is an `.item()` that stock would make an integer symbol."""
        self.is_truncated = False
        """Whether Python would have made an int of a float that stays a float here."""
        self.outer_frame: Translator | None = None
        """While it traces code that eager may skip, the innermost frame that outlives that code."""

    def begin(self, reader: Translator) -> bool:
        """Whether to go ahead. `reader` is the frame that gets the value."""
        trace, given_up = self._trace, self._trace.lessons.given_up
        if not trace.is_enabled or len(given_up) >= _MAX_RESTARTS:
            return False
        if not (trace.skipped_from or _may_reach_check(reader)):
            return False
        trace.refusal = given_up.get(self._key, "")
        trace.departs |= not trace.refusal
        return not trace.refusal

    def give_up(self, reason: str = "") -> NoReturn:
        default = "a value taken from a tensor is used for more than checks"
        reason = self._trace.lessons.given_up[self._key] = reason or self._trace.refusal or default
        self._trace.restart(reason)

    @contextmanager
    def trying(self) -> Iterator[None]:
        try:
            yield
        except (_Restart, exc.UnspecializeRestartAnalysis, ReturnValueOp):
            raise
        except Exception as error:
            cause = str(error).partition("\n")[0]
            self.give_up(self._trace.refusal or f"it calls what a check may not ({cause})")
