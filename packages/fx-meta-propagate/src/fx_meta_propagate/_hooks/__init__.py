"""The code that wraps torch's private functions. This file turns the hooks on and off.

It runs inside `import torch`, so it needs only the standard library. A hook is put in place when
its torch module is imported, and the hook's own module is imported when it is first called.
"""

import functools
import inspect
import os
import re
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
# How a parameter of each kind is written in the table of hooks.
_SPELLING: dict[Any, str] = {
    inspect.Parameter.POSITIONAL_ONLY: "{}/",
    inspect.Parameter.VAR_POSITIONAL: "*",
    inspect.Parameter.VAR_KEYWORD: "**",
}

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
    if key not in (*_keys.PLACE, *_keys.LINEAGE, _keys.GUARDS, *_keys.unknown_to_torch()):
        _keys.registered.append(key)
    if is_installed() and "torch.fx.proxy" in sys.modules:
        _extend_copied_keys()


def _extend_copied_keys() -> None:
    copied = sys.modules["torch.fx.proxy"]._COPY_META_FIELDS
    added = [key for key in _keys.unknown_to_torch() if key not in copied]
    copied.extend(added)
    _copied_keys.extend(added)


class Refusal(Exception):
    """An error that a hook raises on purpose. Any other means that it doesn't fit this torch."""


class _Call:
    """Stands for the original function in one call of a hook, and keeps the first outcome."""

    __slots__ = ("error", "function", "results")

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.results: list[Any] = []
        self.error: Exception | None = None

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self.results.append(self.function(*args, **kwargs))
        except Exception as error:
            self.error = error
            raise
        return self.results[-1]


class _Patch:
    """One torch function, replaced by a wrapper that calls `hook(original, *args, **kwargs)`.

    A signature does not show all that a hook relies on. So if the hook's own code fails, the caller
    still gets what the original returns, which runs only once, and the hooks come off.
    """

    def __init__(self, label: str, owner: Any, name: str, handler: str) -> None:
        self.owner, self.name, self.handler = owner, name, handler
        self.original = original = getattr(owner, name)
        self.hook: Callable[..., Any] | None = self._load_and_call

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self.hook is None:
                return original(*args, **kwargs)
            call = _Call(original)
            try:
                return self.hook(call.run, *args, **kwargs)
            except Exception as error:
                if error is call.error or isinstance(error, Refusal):
                    raise
                reason = f"{type(error).__name__}: {error}"
            finally:
                call.error = None  # Its traceback leads back here, which would make a cycle.
            # If this raises too, the arguments were at fault, and the hooks can stay.
            result = call.results[0] if call.results else original(*args, **kwargs)
            _give_up(label, reason)
            return result

        self.wrapper = wrapper
        setattr(owner, name, wrapper)

    def _load_and_call(self, /, *args: Any, **kwargs: Any) -> Any:
        module, function = self.handler.split(".")
        self.hook = hook = getattr(import_module(f"{__name__}.{module}"), function)
        return hook(*args, **kwargs)

    def undo(self) -> None:
        # Someone may have wrapped our wrapper. Then it has to stay, and just passes calls on.
        self.hook = None
        if getattr(self.owner, self.name, None) is self.wrapper:
            setattr(self.owner, self.name, self.original)


def _patch_modules(names: list[str], importers: tuple[str, ...]) -> None:
    if not is_installed():  # uninstalled while the module was being imported
        return
    first = len(_patches)
    for name in names:
        for hook in HOOKS[name]:
            try:
                _apply(name, hook)
                if name == "torch.fx.proxy":
                    _extend_copied_keys()
            except Exception as error:
                _give_up(f"{name}.{hook[0]}", str(error))
                return
    _rebind({patch.name: (patch.original, patch.wrapper) for patch in _patches[first:]}, importers)


def _apply(module: str, hook: Hook) -> None:
    path, parameters, handler = hook
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, sys.modules[module])
    function = getattr(owner, name)
    if handler:
        _check_signature(function, parameters)
        _patches.append(_Patch(f"{module}.{path}", owner, name, handler))


def _check_signature(function: Any, expected: str) -> None:
    """Check a function and those that it wraps. A wrapper that passes anything on always fits."""
    inner = getattr(function, "__wrapped__", None)
    if inner is not None:
        _check_signature(inner, expected)
        if not inspect.isfunction(function):  # A cache written in C has no signature of its own.
            return
    words: list[str] = []
    for each in inspect.signature(function, follow_wrapped=False).parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        words.append(_SPELLING.get(each.kind, "{}").format(each.name))
    named = words[:-2]
    if words[-2:] == ["*", "**"] and (inner or named == expected.split()[: len(named)]):
        return
    if not re.fullmatch(expected.replace("*", r"\*"), found := " ".join(words)):
        raise TypeError(f"its parameters are {found!r}, not {expected!r}")


def _rebind(swaps: dict[str, tuple[Any, Any]], importers: tuple[str, ...]) -> None:
    """Reach the modules that imported a function by name before it was swapped."""
    for name in [name for name in list(sys.modules) if name.startswith(importers)]:
        module = sys.modules.get(name)
        if type(module) is type(sys):  # a lazy module might import things when it is looked at
            namespace = module.__dict__
            for key in swaps.keys() & namespace.keys():
                if namespace[key] is swaps[key][0]:
                    namespace[key] = swaps[key][1]


def _give_up(label: str, reason: str) -> None:
    if not is_installed():  # A hook that was still running when the hooks came off has failed too.
        return
    uninstall()
    warnings.warn(
        f"fx-meta-propagate is off: its hook on {label} doesn't fit this torch ({reason})",
        RuntimeWarning,
        stacklevel=2,
    )
