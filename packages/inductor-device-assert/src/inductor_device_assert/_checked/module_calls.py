"""Inside `checked()`, see the calls of outermost modules.

`Module.__call__` asks `self._compiled_call_impl` what to call in place of `_call_impl`.
That is None on the class. A descriptor in its place slows no inner module down as a global hook
would, and gets the keyword arguments too.
"""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import sys
from collections.abc import Iterable
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import skip_code
from torch.nn.modules.module import register_module_module_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import keystr, tree_flatten, tree_flatten_with_path

from .._install.patches import Patches
from .._ir.place import Place
from .._runtime import threads
from . import modules, watcher
from .calls import Recording, devices_in_use, this_thread
from .floats import leaves

_NAME = "_compiled_call_impl"
_exists, _is_training = functools.partial(operator.is_not, None), operator.attrgetter("training")


class ModuleCall(Recording):
    def __init__(self, module: nn.Module, root: nn.Module | None, given: object) -> None:
        super().__init__(devices_in_use())
        self.module = modules.unwrapped(module)
        self.root = self.module if root is None else root
        self.args, self._structure = tree_flatten(given)
        self.place = modules.users_line() or Place()
        facts = modules.facts(self.module)
        self.is_model = facts.has_parameters
        """If not, it is a loss, a transform or a metric, whose results are not tested."""
        self.may_run_again = facts.obstacle is None
        self._modules: list[Any] = list(filter(_exists, map(operator.call, facts.modules)))
        self._modes = list(map(_is_training, self._modules))
        self._versions = self._current_versions()
        self._frame: FrameType | None = None

    def _current_versions(self) -> list[int | None]:
        return [
            x._version if torch.is_tensor(x) and not x.is_inference() else None for x in self.args
        ]

    def run(self, args: list[Any]) -> list[Any]:
        self._frame = sys._getframe()
        positional, named = self._structure.unflatten(list(map(_own_copy, args)))
        modes = zip(self._modules, self._modes, strict=True)
        changed = [module for module, training in modes if module.training != training]
        try:
            _switch_modes(changed)
            return leaves(self.module(*positional, **named))
        finally:
            _switch_modes(changed)
            self._frame = None

    def renew(self) -> None:
        super().renew()
        self._versions = self._current_versions()

    def buffers(self) -> Iterable[torch.Tensor]:
        return self.module.buffers()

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

    def is_intact(self) -> bool:
        pairs = zip(self._versions, self._current_versions(), strict=True)
        return all(now is None or now == then for then, now in pairs)

    def obstacle(self) -> str | None:
        if not self.is_intact():
            return "an argument has been changed in place"
        return modules.facts(self.module).obstacle


def _switch_modes(changed: list[nn.Module]) -> None:
    """`eval()` may have been called before the failure came to light."""
    for module in changed:
        module.training = not module.training


class _SharingTensors(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0] if function is torch.Tensor.__deepcopy__ else function(*args, **kwargs or {})


def _own_copy(argument: Any) -> Any:
    """Of an object that the call may change, such as a KV cache. The tracer sees to its tensors."""
    if torch.is_tensor(argument) or callable(argument):
        return argument
    try:
        with _SharingTensors():
            return copy.deepcopy(argument)
    except Exception:
        return argument


class _Outermost:
    """`Module.compile()` sets the attribute on an instance, so this has to keep that too."""

    def __get__(self, module: nn.Module | None, owner: object = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or module is None:
            return None
        own = module.__dict__.get(_NAME)
        return (
            own if this_thread.call else functools.partial(_call, module, own or module._call_impl)
        )

    def __set__(self, module: nn.Module, value: Any) -> None:
        is_ours = isinstance(value, functools.partial) and value.func is _call
        module.__dict__[_NAME] = value.args[1] if is_ours else value

    def __delete__(self, module: nn.Module) -> None:
        del module.__dict__[_NAME]


def _call(module: nn.Module, function: Any, /, *args: object, **kwargs: object) -> Any:
    if (current := _start(module, args, kwargs)) is None:
        return function(*args, **kwargs)
    active, call, needs_gradient = current
    return active.run(call, needs_gradient, function, args, kwargs)


@threads.untraced
def _start(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, ModuleCall, bool] | None:
    if (active := watcher.current()) is None or not watcher.is_plain_eager():
        return None
    try:
        call = ModuleCall(module, active.root, (args, kwargs))
    except RecursionError:  # An argument contains itself.
        return None
    needs_gradient = torch.is_grad_enabled() and (
        any(weight.requires_grad for weight in module.parameters())
        or any(getattr(x, "requires_grad", False) for x in call.args)
    )
    is_stateful = call.is_model or any(modules.facts(call.module).buffers)
    return (active, call, needs_gradient) if needs_gradient or is_stateful else None


_OUTERMOST = _Outermost()


def install(patches: Patches) -> None:
    for function in (_Outermost.__get__, _call):
        skip_code(function.__code__)
    setattr(nn.Module, _NAME, _OUTERMOST)
    patches.on_undo(lambda: setattr(nn.Module, _NAME, None))
    modules.forget_facts()
    patches.on_undo(register_module_module_registration_hook(_adding_module).remove)


@threads.untraced
def _adding_module(parent: nn.Module, *_: object) -> None:
    """Slicing a `ModuleList` comes here too, as many models do in each call."""
    modules.forget_facts(parent)
