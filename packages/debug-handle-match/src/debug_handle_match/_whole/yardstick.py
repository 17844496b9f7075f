"""Decide whether a run's results are further from the eager run's than rounding explains.

No formula says how a whole program magnifies rounding errors, so that is measured, by eager runs
that round in other ways. They are made only until they explain the difference.
"""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from .._errors import blaming, summary
from .._judge.distance import difference, finite, norm, numbers, relative, worst
from .._judge.tolerance import Limits
from .float64 import Float64
from .program import Program, Results
from .shaken import Shaken

Key = tuple[str, str]
_TRIALS = 8
#: A right result may be this many times as far off as the furthest trial.
_MARGIN = 3
#: Elements this many times the median, such as a mask's, say nothing about the others' errors.
_HUGE = 1e4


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

    @property
    def phase(self) -> str:
        """A wrong gradient spoils the state that an optimizer writes, so that comes last."""
        kinds = {kind for kind, _ in self.misses}
        return "backward" if "gradient" in kinds and "output" not in kinds else "forward"

    @property
    def first(self) -> Key:
        return min(self.misses, key=lambda key: ["output", "gradient", "state"].index(key[0]))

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
        if unsteady := [key for key in self.want if self._error(key, again.get(key)) > 1e-2]:
            self._add(again)
            name = (
                f"{unsteady[0][1]} and {len(unsteady) - 1} more" if unsteady[1:] else unsteady[0][1]
            )
            self.unchecked.append(f"{name}, which two eager runs do not agree on.")

    def judge(self, got: Results, *, strict: bool = False) -> Outcome:
        """`strict` holds each element to its own rounding error, and not to its neighbours'."""
        misses = dict.fromkeys([*self.want, *got], Miss(0, ""))
        while True:
            found = {key: self._miss(key, got, strict) for key in misses}
            misses = {key: miss for key, miss in found.items() if miss}
            if all(miss.error == math.inf for miss in misses.values()) or not self._try_more():
                break
        errors = [miss.error for miss in misses.values()]
        return Outcome(max(self._pooled(got, self.want), *errors, 0), misses)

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
            if pair := _comparable(value, self._result(self.want, key)):
                moved = finite(_gap(*pair, self._result(self.want, key)))
                most, length = self._noise.get(key, (moved, 0.0))
                ordinary = norm(moved * _ordinary(pair[1]))
                self._noise[key] = torch.maximum(most, moved), max(length, ordinary)

    def _result(self, results: Results, key: Key) -> Any:
        return results[key] if key in results else self.program.initial(key)

    def _error(self, key: Key, value: Any) -> float:
        pair = _comparable(value, self._result(self.want, key))
        return relative(difference(*pair), pair[1]) if pair else math.inf

    def _pooled(self, got: Results, want: Results) -> float:
        """A gradient that should be 0 is all rounding error, so each kind is taken as a whole."""
        totals: dict[str, tuple[float, float]] = {}
        for key, value in want.items():
            if pair := _comparable(self._result(got, key), value):
                gap, size = totals.get(key[0], (0.0, 0.0))
                more = norm(difference(*pair)), norm(finite(pair[1]))
                totals[key[0]] = math.hypot(gap, more[0]), math.hypot(size, more[1])
        return max((gap / (size or 1) for gap, size in totals.values()), default=0.0)

    def _miss(self, key: Key, results: Results, strict: bool) -> Miss | None:
        theirs, ours = self._result(results, key), self._result(self.want, key)
        if key[0] == "gradient":  # A gradient of zeros is as good as none.
            theirs = torch.zeros_like(ours) if theirs is None else theirs
            ours = torch.zeros_like(theirs) if ours is None else ours
        if key[0] == "state" and (
            ours is None or (key not in self.want and not torch.is_tensor(ours))
        ):
            return None  # The compiler's own bookkeeping, as on an optimizer.
        if problem := _unlike(theirs, ours, key[0] != "state"):
            return Miss(math.inf, problem)
        got, want = _comparable(theirs, ours) or (torch.zeros(()), torch.zeros(()))
        gap = _gap(got, want, ours)
        if not _is_float(ours) and torch.is_tensor(ours) and torch.is_tensor(theirs):
            gap = torch.maximum(gap, theirs.to(ours.device) != ours)  # float64 drops digits
        if not gap.any():
            return None
        size, limits = finite(want).abs(), self._limits
        allowed = (limits.atol or 0) + size * (limits.rtol or 0)
        if _is_float(ours):
            kind = torch.finfo(ours.dtype if torch.is_tensor(ours) else torch.float32)
            allowed += size * kind.eps * (1 if kind.bits < 32 else 4) + kind.tiny
        gap = gap.where(gap > allowed, 0)
        each, length = self._noise.get(key, (torch.zeros_like(gap), 0.0))
        ordinary = _ordinary(want)
        # Which elements a rounding error reaches, as when it flips a ReLU, is a matter of chance.
        is_chance = not strict and (_is_float(ours) or each.count_nonzero() >= _TRIALS)
        floor = (each * ordinary).max() if is_chance else 0
        over = gap > _MARGIN * each.clamp(min=floor)
        if not over.any() and norm(gap * ordinary) > _MARGIN * length:
            over = gap > each
        if not over.any():
            return None
        exact = difference(got, want)
        atol = finite(exact.where(over, 0)).max().item() / 2 or _MARGIN * each.max().item() + 1e-3
        return Miss(relative(exact, want), worst(got, want, over), atol)


def _comparable(theirs: Any, ours: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    if theirs is None or ours is None or not isinstance(theirs, torch.Tensor | int | float):
        return None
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


def _ordinary(want: torch.Tensor) -> torch.Tensor:
    size = finite(want).abs_()
    sample = size.flatten()[:: size.numel() // 4096 * 2 + 1]
    sample = sample[sample > 0]
    if not len(sample):
        return torch.ones_like(size, dtype=torch.bool)
    low, middle = sample.quantile(0.1).item(), sample.median().item()
    # Most of the elements may be masked.
    return size <= min(_HUGE * middle, max(_HUGE * low, 1e3))


def _is_float(value: Any) -> bool:
    if torch.is_tensor(value):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float)
