"""Which automatic checks to add, and where."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from .._ir.place import module_of

CHECKS = ("nan", "inf", "index", "div", "probability")
DEFAULT = ("nan", "index", "div", "probability")


@dataclass(frozen=True)
class Selection:
    checks: tuple[str, ...]
    modules: tuple[str, ...] | None = None
    """Patterns for the paths of the modules to check, with their submodules."""
    by_block: bool = False
    """Whether `checked()` has asked for them, and not the backend's name."""

    # The rest is about one graph.
    inputs: tuple[str, ...] = ()
    """What the user calls each of the graph's inputs."""
    places: str = ""
    """A digest of where each op was written, for the caches' keys."""
    is_partial: bool = False
    """Whether what the graph returns only crosses a graph break."""
    ends_in_break: bool = False
    untested: tuple[int, ...] = ()
    """The numbers of the results that may hold a NaN."""

    @property
    def kinds(self) -> tuple[str, ...]:
        """The values that a result must not hold."""
        return tuple(kind for kind in ("nan", "inf") if kind in self.checks)

    @property
    def tests_gradients(self) -> bool:
        """A block tests them once for each step, which costs less than a test in each graph."""
        return not self.by_block and bool(self.kinds)

    def covers(self, meta: Mapping[str, object]) -> bool:
        return self.modules is None or any(matches(p, module_of(meta)) for p in self.modules)


def matches(pattern: str, path: str | None) -> bool:
    return fnmatchcase(path or "", pattern) or fnmatchcase(path or "", f"{pattern}.*")


def names(option: str, given: Any, known: Iterable[str] | None = None) -> tuple[str, ...]:
    """An option's value: a name, or a collection of them."""
    items = [given] if isinstance(given, str) else given
    is_collection = isinstance(items, (list, tuple, set, frozenset))
    if not (is_collection and all(isinstance(item, str) for item in items)):
        raise TypeError(f"{option} must be a list of names, not {given!r}")
    if known is not None and (unknown := sorted(set(items) - set(known))):
        raise ValueError(
            f"{option}: unknown check {', '.join(map(repr, unknown))}. "
            f"The checks are {', '.join(map(repr, known))}."
        )
    return tuple(sorted(set(items)))


def refuse_unknown_modules(who: str, selection: Selection, paths: Collection[str | None]) -> None:
    for pattern in selection.modules or ():
        if not any(matches(pattern, path) for path in paths):
            known = ", ".join(sorted(filter(None, paths), key=len)[:12]) or "none"
            raise ValueError(f"{who}: no module matches {pattern!r}. Some that run: {known}")
