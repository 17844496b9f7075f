"""What a function can reach, and so change: found by name, saved, and put back."""

import argparse
import collections
import contextlib
import functools
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .._hooks.compiler import is_compilers
from .._hooks.dispatch import is_dense
from .._hooks.programs import map_tensors

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLAIN = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_SCALARS = (bool, int, float, complex, str, bytes, type(None))
#: A module's own dictionaries, which a name such as `layers.0.weight` passes over.
_UNNAMED = ("_parameters", "_buffers", "_modules")


def walk(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each object that can be reached from `roots`, once, by its shortest name.

    A tensor comes by each of its names, since two that are equal in one run may be one in another.
    """
    todo, seen = collections.deque(roots.items()), {}
    while todo:
        name, value = todo.popleft()
        is_repeat = id(value) in seen and isinstance(value, torch.Tensor | np.ndarray | np.number)
        if is_repeat or isinstance(value, _SCALARS):
            yield name, value
        elif id(value) not in seen:
            seen[id(value)] = value  # Kept alive, or its id could be used again.
            yield name, value
            todo.extend(_children(name, value))


def _children(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield f"{name}[{key if isinstance(key, _SCALARS) else index!r}]", item
    elif isinstance(value, list | tuple | collections.deque):
        yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, types.MethodType):
        yield from ((name, value.__self__), (name, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((name, value.func), ("args", value.args), *value.keywords.items())
    elif isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        yield from ((key, c.cell_contents) for key, c in cells if c != types.CellType())
        yield from ((key, space[key]) for space, key in _globals(value) if key in space)
        yield "defaults", (value.__defaults__, value.__kwdefaults__)
    elif _has_state(value):
        for key, item in {**getattr(value, "__dict__", {}), **_in_slots(value)}.items():
            inner = item.items() if key in _UNNAMED and isinstance(item, dict) else [(key, item)]
            yield from ((f"{name}.{k}".lstrip("."), v) for k, v in inner if not k.startswith("__"))
        kinds = value.__mro__[1:] if isinstance(value, type) else [type(value)]
        yield from ((kind.__name__, kind) for kind in kinds)


def _has_state(value: Any) -> bool:
    """Whether its attributes are the program's own, unlike a logger's or a library's classes'."""
    if isinstance(value, type):
        return is_users(sys.modules.get(value.__module__))
    # A compiled function holds the compiler, and through that most of the process.
    if is_compilers(value) or isinstance(value, types.ModuleType):
        return False
    home = str(type(value).__module__).partition(".")[0]
    is_standard = home in sys.stdlib_module_names and not isinstance(value, _PLAIN)
    has_dict = isinstance(getattr(value, "__dict__", None), dict)
    return not is_standard and (has_dict or bool(_slots(value)))


def _slots(value: Any) -> dict[str, Any]:
    kinds = (vars(kind) for kind in type(value).__mro__ if "__slots__" in vars(kind))
    return {
        k: v for kind in kinds for k, v in kind.items() if type(v) is types.MemberDescriptorType
    }


def _in_slots(value: Any) -> dict[str, Any]:
    held = {}
    for key, slot in _slots(value).items():
        with contextlib.suppress(AttributeError):  # It is empty.
            held[key] = slot.__get__(value)
    return held


def is_users(module: Any) -> bool:
    name = getattr(module, "__name__", "").partition(".")[0]
    file = getattr(module, "__file__", None) or ""
    known = name in sys.stdlib_module_names or name in ("torch", "debug_handle_match")
    return not known and not file.startswith(_LIBRARIES)


def global_names(function: types.FunctionType) -> list[str]:
    """The names of globals and attributes in a function, and in those that it defines."""
    codes = [function.__code__]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    return list(dict.fromkeys(name for code in codes for name in code.co_names))


def users_names(objects: Iterable[Any]) -> set[str]:
    """The variables and attributes that the user's own functions and classes among these name."""
    names: set[str] = set()
    for value in objects:
        for member in vars(value).values() if isinstance(value, type) else [value]:
            if type(member) is types.FunctionType and is_users(sys.modules.get(member.__module__)):
                names.update(global_names(member), member.__code__.co_freevars)
    return names


def _globals(function: types.FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """The global variables that a function of the user's names, also in the user's modules."""
    if not is_users(sys.modules.get(function.__globals__.get("__name__", ""))):
        return
    names = global_names(function)
    used = (function.__globals__.get(name) for name in names)
    spaces = [vars(m) for m in used if isinstance(m, types.ModuleType) and is_users(m)]
    yield from ((space, name) for space in (function.__globals__, *spaces) for name in names)


def memory(tensor: torch.Tensor, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """All of the tensor's storage."""
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(tensor.untyped_storage())


def copies(values: Any, made: dict[int, Any] | None = None) -> Any:
    """Tensors with the same strides, which share memory as these do. `made` has the storages."""
    storages = {} if made is None else made

    def copy(old: torch.Tensor) -> torch.Tensor:
        if not is_dense(old):
            new = old.detach().clone()
        else:
            storage = old.untyped_storage()
            if id(storage) not in storages:
                storages[id(storage)] = storage, storage.clone()
            layout = old.storage_offset(), old.shape, old.stride()
            new = old.detach().new_empty(0).set_(storages[id(storage)][1], *layout)
            new = new.conj() if old.is_conj() else new
            new = old.detach().clone() if old.is_neg() else new
        if isinstance(old, torch.nn.Parameter):
            return torch.nn.Parameter(new, old.requires_grad)
        return new.requires_grad_(old.requires_grad)

    return map_tensors(copy, values)


class Snapshot:
    """The objects that `roots` reach, and the random generators, as they are now."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.objects = dict(walk(roots))
        self._undo: list[Callable[[], Any]] = []
        #: By a tensor's id, a view of it as it was, and a copy of that view's storage.
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}
        self._storages: dict[int, torch.Tensor] = {}
        self._arrays: dict[int, np.ndarray] = {}
        self._numpy = _numpy_position()
        self._generators = [torch.default_generator]
        if torch.cuda.is_initialized():
            self._generators += torch.cuda.default_generators
        self._seeds = [generator.get_state() for generator in self._generators]
        for _, value in walk({**roots, "": (roots.get(""), *self._generators, random, np.random)}):
            self._save(value)

    def has_drawn(self) -> bool:
        """Whether torch has drawn random numbers since."""
        pairs = zip(self._generators, self._seeds, strict=True)
        return any(not generator.get_state().equal(seed) for generator, seed in pairs)

    def has_drawn_in_numpy(self) -> bool:
        return _numpy_position() != self._numpy

    def owns(self, tensor: torch.Tensor) -> bool:
        """Whether its memory was there already."""
        return id(tensor.untyped_storage()) in self._storages

    def has_changed(self, tensor: Any) -> bool:
        if isinstance(tensor, np.ndarray | np.number):
            before = self._arrays.get(id(tensor))  # One that can't be written has no copy.
            return before is not None and not np.array_equal(tensor, before, equal_nan=True)
        if id(tensor) not in self._tensors:
            return True
        _, view, saved = self._tensors[id(tensor)]
        return not tensor.is_set_to(view) or not memory(view).equal(saved)

    def restore(self) -> None:
        for undo in self._undo:
            undo()
        for tensor, view, saved in self._tensors.values():
            if not memory(view).equal(saved):
                memory(view)[: len(saved)].copy_(saved)
            if tensor.numel() and not tensor.is_set_to(view):
                tensor.data = view

    def _save(self, value: Any) -> None:
        later = self._later
        if isinstance(value, torch.Tensor):
            self._save_tensor(value)
        elif isinstance(value, dict):
            later(_refill, value, dict(value))
        elif isinstance(value, list | set | collections.deque):
            later(_refill, value, list(value))
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            later(np.copyto, value, self._arrays.setdefault(id(value), value.copy()))
        elif isinstance(value, torch.Generator | np.random.RandomState) or value is np.random:
            later(value.set_state, value.get_state())
        elif isinstance(value, random.Random) or value is random:
            later(value.setstate, value.getstate())
        elif isinstance(value, np.random.Generator):
            later(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif isinstance(value, types.FunctionType):
            for cell in value.__closure__ or ():
                if cell != types.CellType():
                    later(setattr, cell, "cell_contents", cell.cell_contents)
            for space, key in _globals(value):
                if key in space:
                    later(space.__setitem__, key, space[key])
        elif isinstance(value, type) and _has_state(value):
            for key, item in vars(value).items():
                if isinstance(item, (*_SCALARS, torch.Tensor)) and not key.startswith("__"):
                    later(_reassign, value, key, item)
        elif _has_state(value):
            later(_refill_slots, value, _in_slots(value))
            own = getattr(value, "__dict__", {})
            for held in (own, *filter(None, map(own.get, _UNNAMED))):
                later(_refill, held, dict(held))

    def _save_tensor(self, tensor: torch.Tensor) -> None:
        self._later(_refill, vars(tensor), dict(vars(tensor)))  # Dynamo leaves marks there.
        if tensor.is_leaf:
            self._later(_make_leaf, tensor)
            self._later(setattr, tensor, "grad", tensor.grad)
            if tensor.grad is not None:
                self._save_tensor(tensor.grad)
        if is_dense(tensor):
            if (key := id(tensor.untyped_storage())) not in self._storages:
                self._storages[key] = memory(tensor).clone()
            self._tensors[id(tensor)] = tensor, tensor.detach(), self._storages[key]

    def _later(self, function: Callable[..., Any], *args: Any) -> None:
        self._undo.append(functools.partial(function, *args))


def _make_leaf(tensor: torch.Tensor) -> None:
    """A buffer that is given a value with a gradient joins that value's graph."""
    if not tensor.is_leaf and tensor._base is None:
        tensor.detach_()


def _refill(container: Any, content: Any) -> None:
    """Some containers are frozen, so one that is as it was is left alone."""
    now, then = (c.values() if isinstance(c, dict) else c for c in (container, content))
    if len(now) != len(then) or any(a is not b for a, b in zip(now, then, strict=True)):
        container.clear()
        (container.extend if hasattr(container, "extend") else container.update)(content)


def _refill_slots(owner: Any, content: dict[str, Any]) -> None:
    """The descriptors pass over `__setattr__`, which a frozen class forbids."""
    for key, slot in _slots(owner).items():
        if key in content:
            slot.__set__(owner, content[key])
        elif key in _in_slots(owner):
            slot.__delete__(owner)


def _numpy_position() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return (state[1].tobytes(), *state[2:]) if isinstance(state, tuple) else (repr(state),)


def _reassign(owner: type, key: str, value: Any) -> None:
    if vars(owner).get(key) is not value:
        setattr(owner, key, value)
