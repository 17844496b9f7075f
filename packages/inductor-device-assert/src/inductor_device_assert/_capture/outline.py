"""Stand-ins that let a raising arm run at compile time, and change nothing.

What it raises is the error's *outline*: the type, and the message with `?` for what is not known.
The stand-ins also note what the arm would need in order to build the real error.
"""

from __future__ import annotations

import builtins
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import torch

from . import allowed

_LITERALS = (str, int, float, bool, bytes, type(None), torch.dtype, torch.device)
# `_PURE` builtins run for real on a stand-in. `_CONVERSIONS` would reveal it, and get one too.
_PURE = {abs, ascii, callable, dict, format, len, list, max, min, repr, round, sorted, str, tuple}
_CONVERSIONS = {bool, float, int, type}
_OPERATORS = "abs add and eq floordiv ge getitem gt invert le lt matmul mod mul ne neg or pow sub"


class Needs(IntEnum):
    """What it takes to build an error. Each level includes those before it."""

    NOTHING = 0
    OBJECTS = 1
    """The frame's arguments and globals, to format them."""
    SIZES = 2
    """The dynamic sizes of tensors that the graph computes."""
    CONTENTS = 3
    """The elements of such tensors."""
    PYTHON = 4
    """The arm is not known to be plain formatting, so it has to run when eager would run it."""


class Undecided(Exception):
    """The code needs a real value to go on."""


@dataclass
class Outline:
    type: type[BaseException] | None
    args: tuple[Any, ...]
    needs: Needs

    @property
    def message(self) -> str:
        return " ".join(map(str, self.args)) or "assertion error"


def is_literal(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(is_literal, value))
    return type(value) in _LITERALS


def is_error_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


class Unknown:
    """Absorbs any use, and prints as `?`.

    Reading it takes `needs`. `known` gives those attributes that are known, and raises for others.
    Calling it is plain formatting only if it `is_pure`.
    """

    def __init__(self, make: StandIns, needs: Needs, is_pure: bool, known: object = {}.__getitem__):
        vars(self).update(_make=make, _needs=needs, _is_pure=is_pure, _known=known)

    def _read(self, *operands: object, is_pure: bool = True) -> Unknown:
        repr(operands)  # Other stand-ins are read too.
        self._make.need(self._needs)
        return Unknown(self._make, self._needs, self._is_pure and is_pure)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        try:
            return self._known(name)
        except (KeyError, AttributeError):
            return self._read(is_pure=allowed.is_reading_method(name))

    def __call__(self, *args: object, **kwargs: object) -> Unknown:
        self._make.need(Needs.NOTHING if self._is_pure and "out" not in kwargs else Needs.PYTHON)
        return self._read(args, kwargs)

    def __format__(self, *_: str) -> str:
        self._read()
        return "?"

    def __bool__(self, *_: object) -> bool:
        raise Undecided

    __repr__: Any = __format__
    __iter__ = __len__ = __index__ = __float__ = __bool__
    __setattr__: Any = __bool__
    __setitem__ = __bool__


for _name in [*_OPERATORS.split(), "truediv"]:
    setattr(Unknown, f"__{_name}__", Unknown._read)
    setattr(Unknown, f"__r{_name}__", Unknown._read)
for _name in ("add", "and", "mul", "or", "sub", "truediv"):
    setattr(Unknown, f"__i{_name}__", Unknown.__bool__)


class StandIns:
    """Makes stand-ins. With `trust_numbers`, the program's numbers are taken as they are now."""

    def __init__(self, trust_numbers: bool) -> None:
        self.needs = Needs.NOTHING
        self._trust_numbers = trust_numbers

    def need(self, needs: Needs) -> None:
        self.needs = max(self.needs, needs)

    def unknown(self, needs: Needs = Needs.PYTHON, is_pure: bool = False) -> Any:
        self.need(needs)
        return Unknown(self, needs, is_pure)

    def tensor(self, example: object, needs: Needs = Needs.CONTENTS) -> Any:
        """For a value that the graph computes. A tensor's dtype, device and fixed sizes show."""
        if not isinstance(example, torch.Tensor):
            return example if is_literal(example) else self.unknown(Needs.SIZES)
        known: dict[str, Any] = {"dtype": example.dtype, "device": example.device}
        known |= {"ndim": example.ndim, "dim": example.dim}
        sizes = Unknown(self, min(needs, Needs.SIZES), True)
        shape = tuple(n if is_literal(n) else sizes for n in example.shape)
        if is_literal(shape):
            known |= {"shape": example.shape, "numel": example.shape.numel}
        else:
            known |= {"shape": shape, "numel": sizes}
        known["size"] = lambda dim=None: known["shape"] if dim is None else shape[dim]
        return Unknown(self, needs, True, known.__getitem__)

    def of(self, value: Any) -> Any:
        """For one of the program's own objects, which may be another by the time a check fails."""
        if is_error_class(value):
            self.need(Needs.NOTHING if value.__module__ == "builtins" else Needs.OBJECTS)
            return type(value.__name__, (_Raised,), {"real": value})
        if inspect.isroutine(value) or isinstance(value, type):
            if value in _PURE:
                return value
            return self.unknown(Needs.OBJECTS, value in _CONVERSIONS or allowed.is_math(value))
        self.need(Needs.OBJECTS)
        if isinstance(value, torch.Tensor):
            return self.tensor(value, Needs.OBJECTS)
        if type(value) is str or (self._trust_numbers and is_literal(value)):
            return value
        return Unknown(self, Needs.OBJECTS, False, lambda name: self.of(attribute(value, name)))

    def scope(self, real: dict[str, object]) -> dict[str, Any]:
        """Globals that hand out a stand-in for each name."""
        make = self

        class Scope(dict[str, Any]):
            def __missing__(self, name: str) -> Any:
                make.need(Needs.OBJECTS if name in real else Needs.NOTHING)
                return make.of(real[name] if name in real else vars(builtins)[name])

        return Scope(__builtins__={})

    def outline(self, run: Callable[[], object], guess: type[BaseException] | None) -> Outline:
        try:
            run()
        except (_Raised, AssertionError) as error:
            kind, given = getattr(error, "real", AssertionError), error.args
            rest = (*vars(error).values(), *(error.__cause__.args if error.__cause__ else ()))
            self.need(Needs.OBJECTS if error.__cause__ or vars(error) else Needs.NOTHING)
        except Exception:  # A stand-in was not enough.
            return Outline(guess, (), Needs.PYTHON)
        args, _ = tuple(arg if is_literal(arg) else str(arg) for arg in given), repr(rest)
        if not is_literal(given + rest):  # Text can do without a tensor, but a payload can't.
            self.need(Needs.OBJECTS if self.needs <= Needs.OBJECTS else Needs.PYTHON)
        return Outline(kind, args, self.needs)


def attribute(owner: object, name: str) -> Any:
    """`getattr`, without running a property."""
    found = inspect.getattr_static(owner, name, _Raised)
    if found is _Raised and isinstance(owner, torch.nn.Module):
        return torch.nn.Module.__getattr__(owner, name)
    return inspect.getattr_static(owner, name)


class _Raised(Exception):
    """Stands for an exception class, whose constructor may do anything."""

    real: type[BaseException]

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args)
        vars(self).update(kwargs)
