"""Inside `checked()`, see the calls of outermost modules.

`Module.__call__` asks `self._compiled_call_impl` what to call in place of `_call_impl`.
That is None on the class. A descriptor in its place slows no inner module down as a global hook
would, and gets the keyword arguments too.
"""

from __future__ import annotations

import functools
import inspect
import sys
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import skip_code
from torch.utils._pytree import keystr, tree_flatten, tree_flatten_with_path, tree_leaves

from .._install.patches import Patches
from .._ir.place import Place
from .._runtime import threads
from . import modules, watcher
from .calls import Recording, devices_in_use, this_thread


class ModuleCall(Recording):
    def __init__(self, module: nn.Module, root: nn.Module | None, given: object) -> None:
        super().__init__(devices_in_use())
        self.module = modules.unwrapped(module)
        self.root = self.module if root is None else root
        self.args, self._structure = tree_flatten(given)
        self.place = modules.users_line() or Place()
        self._frame: FrameType | None = None

    def run(self, args: list[Any]) -> list[Any]:
        self._frame = sys._getframe()
        positional, named = self._structure.unflatten(args)
        try:
            return tree_leaves(self.module(*positional, **named))
        finally:
            self._frame = None

    @functools.cached_property
    def paths(self) -> dict[nn.Module, str]:
        return modules.paths(self.module) | modules.paths(self.root)

    def locate(self) -> Place:
        inside = (self.paths[m] for m in modules.running(self._frame) if m in self.paths)
        line = modules.users_line(self._frame) or self.place
        return replace(line, module=next(inside, None) or None)

    def names(self) -> list[str]:
        positional, named = self._structure.unflatten(range(len(self.args)))
        try:
            given = inspect.signature(self.module.forward).bind(*positional, **named).arguments
        except (TypeError, ValueError):
            given = {"args": positional, **named}
        given = {**given.pop("kwargs", {}), **given}
        names = {n: path[0].key + keystr(path[1:]) for path, n in tree_flatten_with_path(given)[0]}  # type: ignore[attr-defined]
        return [names.get(number, "an argument") for number in range(len(self.args))]

    def obstacle(self) -> str | None:
        return watcher.facts(self.module).obstacle


class _Outermost:
    def __get__(self, module: nn.Module | None, owner: object = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or module is None or this_thread.call is not None:
            return None
        return functools.partial(_call, module)


def _call(module: nn.Module, /, *args: object, **kwargs: object) -> Any:
    current = _start(module, args, kwargs)
    if current is None:
        return module._call_impl(*args, **kwargs)
    active, call, needs_gradient = current
    return active.run(call, needs_gradient, module._call_impl, args, kwargs)


@threads.untraced
def _start(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, ModuleCall, bool] | None:
    if (active := watcher.current()) is None or not watcher.is_plain_eager():
        return None
    facts = watcher.facts(modules.unwrapped(module))
    needs_gradient = torch.is_grad_enabled() and (
        any(weight.requires_grad for weight in module.parameters())
        or any(getattr(x, "requires_grad", False) for x in tree_leaves((args, kwargs)))
    )
    if not (needs_gradient or facts.has_parameters):  # It is a transform or a metric.
        return None
    return active, ModuleCall(module, active.root, (args, kwargs)), needs_gradient


_OUTERMOST = _Outermost()


def install(patches: Patches) -> None:
    for function in (_Outermost.__get__, _call):
        skip_code(function.__code__)
    nn.Module._compiled_call_impl = _OUTERMOST  # type: ignore[assignment]
    patches.on_undo(lambda: setattr(nn.Module, "_compiled_call_impl", None))
