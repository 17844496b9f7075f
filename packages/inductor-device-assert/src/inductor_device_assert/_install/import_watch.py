"""Run a function once a module has been imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class ImportWatch:
    """A `sys.meta_path` finder that lets the other finders load a module, then calls back."""

    def __init__(self) -> None:
        self.waiting: dict[str, Callable[[], None]] = {}
        self._searching: set[str] = set()

    def after(self, name: str, callback: Callable[[], None]) -> None:
        if name in sys.modules:
            callback()
            return
        self.waiting[name] = callback
        # It stays there: taking a finder out while another thread imports would skip the next one.
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = find_spec(name)
        finally:
            self._searching.discard(name)
        if spec is not None:
            spec.loader = _Loader(spec.loader, lambda: self.waiting.pop(name, lambda: None)())  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, done: Callable[[], None]) -> None:
        self._loader = loader
        self._done = done

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._done()
