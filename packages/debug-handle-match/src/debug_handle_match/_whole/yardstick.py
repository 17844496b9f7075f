"""Decide whether a run's results are further from the eager run's than rounding explains.

No formula says how a whole program magnifies rounding errors, so that is measured, by eager runs
that round in other ways. They are made only until they explain the difference.
"""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from .._errors import InputError, blaming, summary
from .._judge.distance import difference, finite, norm, numbers, relative, worst
from .._judge.tolerance import Limits
from .float64 import Float64
from .program import KINDS, Program, Results
from .shaken import Shaken

Key = tuple[str, str]
_TRIALS = 8
#: A right result may be this many times as far off as the furthest trial.
_MARGIN = 3
#: Elements this many times the median, such as a mask's, say nothing about the others' errors.
_HUGE = 1e4
#: An element may take on the rounding error of one that is this many times its size.
_LARGER = 16


@dataclass(frozen=True)
class Miss:
    """A result that is wrong."""

    error: float
    detail: str
    #: A difference between elements that rounding does not reach, and this fault does.
    atol: float = 0.0


@dataclass
class Outcome:
    #: The relative L2 error of all outputs, all gradients or all state, or of one that is wrong.
    error: float = 0.0
    misses: dict[Key, Miss] = field(default_factory=dict)
    #: The results that differ, though that need not be a fault.
    unjudged: list[Key] = field(default_factory=list)

    @property
    def phase(self) -> str:
        """A wrong gradient spoils the state that an optimizer writes, so that comes last."""
        kinds = {kind for kind, _ in self.misses}
        return "backward" if "gradient" in kinds and "output" not in kinds else "forward"

    @property
    def first(self) -> Key:
        return min(self.misses, key=lambda key: KINDS.index(key[0]))

    @property
    def atol(self) -> float:
        return self.misses[self.first].atol

    def describe(self) -> str:
        key = self.first
        name = f"the gradient of {key[1]}" if key[0] == "gradient" else key[1]
        others = f", and so are {len(self.misses) - 1} more" * (len(self.misses) > 1)
        return f"{name} is wrong{others}: {self.misses[key].detail}"


class Yardstick:
    def __init__(self, program: Program, limits: Limits, *, repeat: bool = True) -> None:
        self.program, self._limits = program, limits
        #: What the verdict leaves out, in sentences.
        self.unchecked: list[str] = []
        try:
            self.want = program.run()
            again = program.run() if repeat else self.want
        except Exception as error:
            had_backward, program.backward = program.backward, False
            with blaming("the reference fails on these inputs"):
                if not had_backward:
                    raise
                self.want, again = program.run(), program.run()
            self.unchecked.append(f"Gradients, since in eager they raise {summary(error)}")
        #: For each result, the most that each element has moved in a trial, and the most in norm.
        self._noise: dict[Key, tuple[torch.Tensor, float]] = {}
        self._trials = 0
        self._exact: Results | None = None
        #: The strings that a trial has changed.
        self._reworded: set[Key] = set()
        self._drift = {key: self._error(key, again.get(key)) for key in self.want}
        clocks = [key for key, value in self.want.items() if _is_clock(value, again.get(key))]
        self._drift |= dict.fromkeys(clocks, 0.0)
        self._unsteady = [*clocks, *(key for key, error in self._drift.items() if error > 1e-2)]
        #: Two runs say nothing of how far a single value may go.
        self._ignored = {key for key in self._unsteady if _is_single(self.want[key])}
        if self._unsteady:
            self._add(again)
            self.unchecked.append(
                f"{listed(self._unsteady)}, which two eager runs do not agree on."
            )

    def require_repeatable(self) -> None:
        """Raise if the eager runs differ so much that a verdict would mean nothing."""
        floats = [key for key, value in self.want.items() if _is_float(value)]
        iterators = self.program.iterators
        moved = [key for key in floats if self._drift[key] > 1e-4] if iterators else []
        # The losses of two batches may well be near each other, so larger results decide.
        main = [key for key in floats if key[0] != "state"] or floats
        main = [key for key in main if not _is_single(self.want[key])] or main
        if moved or (main and all(self._drift[key] > 1e-2 for key in main)):
            source = (
                f"the iterator {iterators[0]}" if iterators else "an iterator, a file or a clock"
            )
            raise InputError(
                f"two eager runs do not agree on {listed(moved or self._unsteady)}, so the compiled"
                f" run can't be judged. If the function reads {source}, read that outside it, and"
                " pass the value as an argument"
            )

    def judge(self, got: Results, *, strict: bool = False) -> Outcome:
        """`strict` holds each element to its own rounding error, and not to its neighbours'."""
        keys = [key for key in {**self.want, **got} if key not in self._ignored]
        excused = {key for key in keys if self._is_bookkeeping(key, got)}
        misses = {key: Miss(0, "") for key in keys if key not in excused}
        while True:
            found = {key: self._miss(key, got, strict) for key in misses}
            misses = {key: miss for key, miss in found.items() if miss}
            if all(miss.error == math.inf for miss in misses.values()) or not self._try_more():
                break
        errors = [miss.error for miss in misses.values()]
        left = [key for key in self.want if key in excused or key in self._reworded]
        unjudged = [key for key in left if self._error(key, self._result(got, key))]
        judged = {key: value for key, value in self.want.items() if key not in excused}
        return Outcome(max(self._pooled(got, judged), *errors, 0), misses, unjudged)

    def against_float64(self, got: Results) -> tuple[float, float] | None:
        """How far eager and `got` are from a float64 run."""
        exact = self._float64()
        return (self._pooled(self.want, exact), self._pooled(got, exact)) if exact else None

    def _try_more(self) -> bool:
        self._trials += 2
        if self._trials > _TRIALS + 2:
            return False
        if self._trials > _TRIALS:
            self._add(self._float64())
            return True
        for trial in (self._trials - 2, self._trials - 1):
            with contextlib.suppress(Exception):  # Such as a check that the program itself makes.
                self._add(self.program.run(Shaken(trial)))
        return True

    def _float64(self) -> Results:
        if self._exact is None:
            self._exact, mode = {}, Float64()
            with contextlib.suppress(Exception):
                self._exact = self.program.run(mode, mode.read)
        return self._exact

    def _add(self, trial: Results) -> None:
        for key, value in trial.items():
            if isinstance(value, str) and value != self.want.get(key):
                self._reworded.add(key)
            if pair := _comparable(value, self._result(self.want, key)):
                moved = finite(_gap(*pair, self._result(self.want, key)))
                most, length = self._noise.get(key, (moved, 0.0))
                ordinary = norm(moved * _ordinary(pair[1]))
                self._noise[key] = torch.maximum(most, moved), max(length, ordinary)

    def _result(self, results: Results, key: Key) -> Any:
        return results[key] if key in results else self.program.initial(key)

    def _error(self, key: Key, value: Any) -> float:
        if isinstance(value, str):
            return float(value != self.want.get(key))
        pair = _comparable(value, self._result(self.want, key))
        return relative(difference(*pair), pair[1]) if pair else math.inf

    def _pooled(self, got: Results, want: Results) -> float:
        """A gradient that should be 0 is all rounding error, so each kind is taken as a whole."""
        totals: dict[str, tuple[float, float]] = {}
        for key, value in want.items():
            if key not in self._ignored and (pair := _comparable(self._result(got, key), value)):
                gap, size = totals.get(key[0], (0.0, 0.0))
                more = norm(difference(*pair)), norm(finite(pair[1]))
                totals[key[0]] = math.hypot(gap, more[0]), math.hypot(size, more[1])
        return max((gap / (size or 1) for gap, size in totals.values()), default=0.0)

    def _is_bookkeeping(self, key: Key, got: Results) -> bool:
        """Whether it is state that a library, or the compiler, may keep otherwise when traced."""
        if key[0] != "state" or self.program.is_users(key):
            return False
        theirs, ours = self._result(got, key), self._result(self.want, key)
        if self.program.is_private(key):
            return not (key in self.want and torch.is_tensor(ours) and _comparable(theirs, ours))
        if torch.is_tensor(ours):
            return False
        return key not in self.want or theirs is None

    def _miss(self, key: Key, results: Results, strict: bool) -> Miss | None:
        theirs, ours = self._result(results, key), self._result(self.want, key)
        if key[0] == "gradient":  # A gradient of zeros is as good as none.
            theirs = torch.zeros_like(ours) if theirs is None else theirs
            ours = torch.zeros_like(theirs) if ours is None else ours
        if key[0] == "memory":
            shares = "it shares memory with an argument or with state, which in eager it does not"
            return None if ours else Miss(math.inf, shares)
        if isinstance(theirs, str) or isinstance(ours, str):
            is_same = type(theirs) is type(ours) and theirs == ours
            wording = f"it is {theirs!r:.80} instead of {ours!r:.80}"
            return None if is_same or key in self._reworded else Miss(1.0, wording)
        if problem := _unlike(theirs, ours, key[0] != "state" or self.program.is_users(key)):
            return Miss(math.inf, problem)
        got, want = _comparable(theirs, ours) or (torch.zeros(()), torch.zeros(()))
        gap = _gap(got, want, ours)
        if not _is_float(ours) and torch.is_tensor(ours) and torch.is_tensor(theirs):
            gap = torch.maximum(gap, theirs.to(ours.device) != ours)  # float64 drops digits
        if not gap.any():
            return None
        size, limits = finite(want).abs(), self._limits
        allowed = (limits.atol or 0) + size * (limits.rtol or 0)
        kind = torch.finfo(
            ours.dtype if torch.is_tensor(ours) and _is_float(ours) else torch.float32
        )
        if _is_float(ours):
            allowed += size * kind.eps * (1 if kind.bits < 32 else 32) + kind.tiny
        gap = gap.where(gap > allowed, 0)
        each, length = self._noise.get(key, (torch.zeros_like(gap), 0.0))
        ordinary = _ordinary(want)
        # Which elements a rounding error reaches, as when it flips a ReLU, is a matter of chance.
        is_chance = not strict and (_is_float(ours) or each.count_nonzero() >= _TRIALS)
        floor = _floor(each * ordinary, size, kind) if is_chance else 0
        over = gap > _MARGIN * each.clamp(min=floor)
        if not over.any() and norm(gap * ordinary) > _MARGIN * length:
            over = gap > each
        if not over.any():
            return None
        exact = difference(got, want)
        atol = finite(exact.where(over, 0)).max().item() / 2 or _MARGIN * each.max().item() + 1e-3
        return Miss(relative(exact, want), worst(got, want, over), atol)


def listed(keys: list[Key]) -> str:
    return f"{keys[0][1]} and {len(keys) - 1} more" if keys[1:] else keys[0][1]


def _floor(noise: torch.Tensor, size: torch.Tensor, kind: torch.finfo) -> torch.Tensor:
    """The noise that each element may take on from the others.

    A jump could have hit any element. Noise that follows an element's size stays with that size.
    """
    share = kind.eps * (4 if kind.bits < 32 else 256)
    jump = noise.where(noise > share * size, 0).max()
    near = size.clamp(min=_sample(size).median().nan_to_num(math.inf)) * _LARGER
    ratio = (noise / size).where((noise <= share * size) & (size > 0), 0).max()
    return (near * ratio).nan_to_num_(0).clamp_(jump, noise.max())


def _is_clock(first: Any, second: Any) -> bool:
    """Whether two readings of a number differ, and not as the float32 sums of a GPU do."""
    if not (type(first) is type(second) is float and abs(first - second) > 0):
        return False
    return numbers(first).item() != first or not math.isclose(first, second, rel_tol=1e-5)


def _is_single(value: Any) -> bool:
    return not torch.is_tensor(value) or value.numel() == 1


def _comparable(theirs: Any, ours: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    if not all(isinstance(value, torch.Tensor | int | float) for value in (theirs, ours)):
        return None
    # A Python integer, such as a hash or a seed, may not fit in a tensor.
    theirs, ours = (float(x) if type(x) is int and abs(x) >> 63 else x for x in (theirs, ours))
    want = numbers(ours)
    got = numbers(theirs, like=want)
    return (got, want) if got.shape == want.shape else None


def _unlike(theirs: Any, ours: Any, typed: bool) -> str:
    if theirs is None or ours is None:
        return "it is missing" if theirs is None else "eager has no such result"
    if not _comparable(theirs, ours):
        shapes = [list(getattr(value, "shape", ())) for value in (theirs, ours)]
        return f"its shape is {shapes[0]} instead of {shapes[1]}"
    if typed and torch.is_tensor(theirs) and torch.is_tensor(ours) and theirs.dtype != ours.dtype:
        return f"its dtype is {theirs.dtype} instead of {ours.dtype}"
    return ""


def _gap(got: torch.Tensor, want: torch.Tensor, ours: Any) -> torch.Tensor:
    """Integers, such as indices, are no nearer to right for being near."""
    gap = difference(got, want)
    return gap if _is_float(ours) else gap.clamp_(max=1)


def _sample(size: torch.Tensor) -> torch.Tensor:
    sample = size.flatten()[:: size.numel() // 4096 * 2 + 1]
    return sample[sample > 0]


def _ordinary(want: torch.Tensor) -> torch.Tensor:
    size = finite(want).abs_()
    sample = _sample(size)
    if not len(sample):
        return torch.ones_like(size, dtype=torch.bool)
    low, middle = sample.quantile(0.1).item(), sample.median().item()
    # Most of the elements may be masked.
    return size <= min(_HUGE * middle, max(_HUGE * low, 1e3))


def _is_float(value: Any) -> bool:
    if torch.is_tensor(value):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float)
