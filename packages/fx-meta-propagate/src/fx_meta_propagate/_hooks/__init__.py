"""The only code that touches torch's private names. This file turns the hooks on and off.

It runs inside `import torch`, so it needs only the standard library. A hook is put in place when
its torch module is imported, and the hook's own module is imported when it is first called.
"""

import functools
import os
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

from .. import _keys
from .finder import ImportWatcher
from .table import HOOKS, Hook

_watcher: ImportWatcher | None = None
_patches: list["_Patch"] = []
_copied_keys: list[str] = []  # those that we added to torch's list

# These describe one node's value, and would be false on any other.
_COMPUTED_KEYS = ("val", "example_value", "tensor_meta", "unbacked_bindings")
_CO_VARARGS = 0x04

# Prefixes of the modules that may hold a hooked function under a name of their own. While torch is
# being imported, only these parts of it can, and looking through the rest would double our cost.
_ANYONE = ("",)
_EARLY_IMPORTERS = ("torch.export", "torch._export", "torch.fx", "torch._higher_order_ops")


def autoload() -> None:
    """The `torch.backends` entry point."""
    if os.environ.get("FX_META_PROPAGATE") != "0":
        _install(_EARLY_IMPORTERS)


def install() -> None:
    """Hook torch's tracers and passes. `import torch` does this, unless FX_META_PROPAGATE=0.

    If a hook doesn't fit this torch, there is one warning, and all of torch stays stock.
    """
    _install(_ANYONE)


def _install(importers: tuple[str, ...]) -> None:
    global _watcher
    if _watcher is None:
        _watcher = ImportWatcher(HOOKS, lambda name: _patch_modules([name], _ANYONE))
        sys.meta_path.insert(0, _watcher)
        _patch_modules([name for name in HOOKS if name in sys.modules], importers)


def uninstall() -> None:
    """Undo `install`."""
    global _watcher
    if _watcher in sys.meta_path:
        sys.meta_path.remove(_watcher)
    _watcher = None
    _rebind({patch.name: (patch.wrapper, patch.original) for patch in _patches}, _ANYONE)
    while _patches:
        _patches.pop().undo()
    while _copied_keys:
        sys.modules["torch.fx.proxy"]._COPY_META_FIELDS.remove(_copied_keys.pop())


def is_installed() -> bool:
    """Whether the hooks are on."""
    return _watcher is not None


def register_key(key: str) -> None:
    """Carry `node.meta[key]` through retracing, rewrites, and save and load."""
    if not isinstance(key, str):
        raise TypeError(f"a key of node.meta must be a str, not {type(key).__name__}")
    if key in _COMPUTED_KEYS:
        raise ValueError(f"{key!r} can't be carried: torch computes it anew for each node")
    if key not in (*_keys.PLACE, *_keys.LINEAGE, *_keys.unknown_to_torch()):
        _keys.registered.append(key)
    if is_installed() and "torch.fx.proxy" in sys.modules:
        _extend_copied_keys()


def _extend_copied_keys() -> None:
    copied = sys.modules["torch.fx.proxy"]._COPY_META_FIELDS
    added = [key for key in _keys.unknown_to_torch() if key not in copied]
    copied.extend(added)
    _copied_keys.extend(added)


class _Patch:
    """One torch function, replaced by a wrapper that calls `hook(original, *args, **kwargs)`."""

    def __init__(self, label: str, owner: Any, name: str, handler: str) -> None:
        self.label, self.owner, self.name, self.handler = label, owner, name, handler
        self.original = original = getattr(owner, name)
        self.hook: Callable[..., Any] = self._load_and_call

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self.hook(original, *args, **kwargs)

        self.wrapper = wrapper
        setattr(owner, name, wrapper)

    def _load_and_call(self, /, *args: Any, **kwargs: Any) -> Any:
        module, function = self.handler.split(".")
        try:
            self.hook = getattr(import_module(f"{__name__}.{module}"), function)
        except (ImportError, AttributeError) as error:  # a name that the hook needs is gone
            _give_up(self.label, error)
        return self.hook(*args, **kwargs)

    def undo(self) -> None:
        # Someone may have wrapped our wrapper. Then it has to stay, and just passes calls on.
        self.hook = lambda original, /, *args, **kwargs: original(*args, **kwargs)
        if getattr(self.owner, self.name) is self.wrapper:
            setattr(self.owner, self.name, self.original)


def _patch_modules(names: list[str], importers: tuple[str, ...]) -> None:
    if not is_installed():  # uninstalled while the module was being imported
        return
    first = len(_patches)
    for name in names:
        for hook in HOOKS[name]:
            try:
                _apply(name, hook)
            except (AttributeError, TypeError) as error:
                _give_up(f"{name}.{hook[0]}", error)
                return
    if "torch.fx.proxy" in names:
        _extend_copied_keys()
    _rebind({patch.name: (patch.original, patch.wrapper) for patch in _patches[first:]}, importers)


def _apply(module: str, hook: Hook) -> None:
    path, parameters, handler = hook
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, sys.modules[module])
    function = getattr(owner, name)
    if parameters:
        while hasattr(function, "__wrapped__"):
            function = function.__wrapped__
        # Another library's wrapper may hide the signature behind *args.
        code, expected = function.__code__, tuple(parameters.split())
        found = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if found[: len(expected)] != expected and not code.co_flags & _CO_VARARGS:
            raise TypeError(f"its parameters are {found}, not {expected}")
    if handler:
        _patches.append(_Patch(f"{module}.{path}", owner, name, handler))


def _rebind(swaps: dict[str, tuple[Any, Any]], importers: tuple[str, ...]) -> None:
    """Reach the modules that imported a function by name before it was swapped."""
    for name in [name for name in list(sys.modules) if name.startswith(importers)]:
        module = sys.modules.get(name)
        if type(module) is type(sys):  # a lazy module might import things when it is looked at
            namespace = module.__dict__
            for key in swaps.keys() & namespace.keys():
                if namespace[key] is swaps[key][0]:
                    namespace[key] = swaps[key][1]


def _give_up(label: str, error: Exception) -> None:
    uninstall()
    warnings.warn(
        f"fx-meta-propagate is off: its hook on {label} doesn't fit this torch ({error})",
        RuntimeWarning,
        stacklevel=2,
    )
