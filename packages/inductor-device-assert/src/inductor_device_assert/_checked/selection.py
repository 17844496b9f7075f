"""Which checks `inductor_checked` adds, and where."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from .._ir.place import module_of

CHECKS = ("nan", "inf", "index", "div")
DEFAULT = ("nan", "index", "div")


@dataclass(frozen=True)
class Selection:
    checks: tuple[str, ...]
    modules: tuple[str, ...] | None = None
    """Patterns for the paths of the modules to check, with their submodules."""
    inputs: tuple[str, ...] = ()
    """What the user calls each of the graph's inputs."""
    places: str = ""
    """A digest of where each op was written, for the caches' keys."""
    is_partial: bool = False
    """Whether what the graph returns only crosses a graph break."""
    is_scaled: bool = False
    """Whether a `GradScaler` deals with gradients that overflow."""

    def covers(self, meta: Mapping[str, object]) -> bool:
        return self.modules is None or any(matches(p, module_of(meta)) for p in self.modules)


def matches(pattern: str, path: str | None) -> bool:
    return fnmatchcase(path or "", pattern) or fnmatchcase(path or "", f"{pattern}.*")


def names(option: str, given: Any, known: Iterable[str] | None = None) -> tuple[str, ...]:
    """An option's value: a name, or a collection of them."""
    items = [given] if isinstance(given, str) else given
    is_collection = isinstance(items, (list, tuple, set, frozenset))
    if not (is_collection and all(isinstance(item, str) for item in items)):
        raise TypeError(
            f"inductor_checked: options[{option!r}] must be a list of names, not {given!r}"
        )
    if known is not None and (unknown := sorted(set(items) - set(known))):
        raise ValueError(
            f"inductor_checked: unknown check {', '.join(map(repr, unknown))}. "
            f"The checks are {', '.join(map(repr, known))}."
        )
    return tuple(sorted(set(items)))
