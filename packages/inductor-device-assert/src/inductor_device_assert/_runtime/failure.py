"""A failed check, and the exception that it becomes."""

from __future__ import annotations

import builtins
import linecache
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from .._error import DeviceAssertionError
from .._ir.message import fill
from .._ir.site import Site

Explain = Callable[[int], BaseException | None]
"""Builds the error of a check, by `Site.number`, from the call in which it failed."""

_UNCLAIMED = "_unclaimed_failure"


class Call(Protocol):
    """A call with automatic checks, which can be run again to find the cause of a failure."""

    may_overflow: bool
    """Whether a `GradScaler` deals with its bad results. It then waits inside a block too."""

    def holds(self, failure: Failure) -> bool:
        """Take over the failure of a call that has all its outputs, if the caller may go on."""

    def error(self, failure: Failure) -> BaseException: ...


@dataclass(frozen=True)
class Failure:
    site: Site
    index: tuple[int, ...] | None = None
    values: dict[str, Any] | None = None
    explain: Explain | None = None
    """Given if the failed frame has returned."""
    call: Call | None = None

    def is_held(self) -> bool:
        return self.call is not None and self.call.holds(self)

    def error(self, explain: Explain | None = None) -> BaseException:
        """Without `explain`, the error is marked so that the failed frame can `claim` it."""
        if self.call is not None and self.site.automatic:
            return self.call.error(replace(self, call=None))
        explain = explain or self.explain
        site = self.site
        error = explain(site.number) if explain and site.number is not None else None
        if error is None:
            error = getattr(builtins, site.kind, RuntimeError)(*self._args())
        error = self.describe(error)
        if site.number is not None and explain is None:
            vars(error)[_UNCLAIMED] = self
        return error

    def _args(self) -> tuple[Any, ...]:
        site = self.site
        if not (site.values or site.texts):
            return site.args
        return (fill(str(site.args[0]), self.values or dict.fromkeys(site.values), site.texts),)

    def describe(self, error: BaseException) -> BaseException:
        """Add the place to eager's error. A plain `AssertionError` is replaced."""
        if type(error) is AssertionError:
            plain, error = error, DeviceAssertionError(*error.args)
            error.__cause__ = plain.__cause__
            error.__suppress_context__ = plain.__suppress_context__
            vars(error).update(vars(plain))
        site, place, distributed = self.site, self.site.place, torch.distributed
        rank = None
        if distributed.is_available() and distributed.is_initialized():
            rank = distributed.get_rank()
        details = {
            "filename": place.filename,
            "lineno": place.lineno,
            "module": place.module,
            "annotation": place.annotation and dict(place.annotation),
            "index": self.index,
            "values": {**self.values, **site.texts} if self.values else dict(site.texts) or None,
            "rank": rank,
        }
        # The class may forbid `setattr`, and the object may have been raised before.
        notes = vars(error).setdefault("__notes__", [])
        is_ours = isinstance(error, DeviceAssertionError) or details.keys() <= vars(error).keys()
        notes[:] = [note for note in notes if not note.startswith(f"  {place.filename}:")]
        for name, value in details.items():
            if is_ours or not (name in vars(error) or hasattr(type(error), name)):
                vars(error)[name] = value
        source = linecache.getline(place.filename or "", place.lineno or 0).strip()
        lines = [
            " on ".join(filter(None, [str(place), "" if rank is None else f"rank {rank}"])),
            source and f"  {source}",
            self.index and f"first failure at index {self.index}",
        ]
        if any(lines):
            notes.insert(0, "\n".join(f"  {line}" for line in lines if line))
        return error


def claim(error: BaseException) -> Failure | None:
    """The failure behind an error, if the frame whose graph has just failed is to deal with it."""
    return vars(error).pop(_UNCLAIMED, None)
