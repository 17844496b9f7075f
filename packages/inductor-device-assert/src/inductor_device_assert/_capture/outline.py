"""Stand-ins that let the code which builds an error run at compile time, and change nothing.

What it raises is the error's *outline*: the type, and the message with `?` for what is not known.
"""

from __future__ import annotations

import builtins
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

_LITERALS = (str, int, float, bool, bytes, type(None), torch.dtype, torch.device)
_PURE = {abs, ascii, callable, dict, format, len, list, max, min, repr, round, sorted, str, tuple}
_OPERATORS = "abs add and eq floordiv ge getitem gt invert le lt matmul mod mul ne neg or pow sub"
_NOTHING: dict[str, Any] = {}


class Undecided(Exception):
    """The code needs a real value to go on."""


@dataclass
class Outline:
    type: type[BaseException] | None
    args: tuple[Any, ...]
    exact: bool
    """Whether this is all there is to know, so that the code need never run again."""

    @property
    def message(self) -> str:
        return " ".join(map(str, self.args)) or "assertion error"


def is_literal(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(is_literal, value))
    return type(value) in _LITERALS


def is_error_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


class Unknown:
    """Absorbs any use, and prints as `?`. `known` gives those attributes that are known."""

    def __init__(self, on_use: Callable[[], object], known: Callable[[str], Any]) -> None:
        vars(self).update(_on_use=on_use, _known=known)

    def _used(self, *_: Any, **__: Any) -> Unknown:
        self._on_use()
        return Unknown(self._on_use, _NOTHING.__getitem__)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        try:
            return self._known(name)
        except (KeyError, AttributeError):
            return self._used()

    def __format__(self, *_: str) -> str:
        self._used()
        return "?"

    def __bool__(self) -> bool:
        raise Undecided

    __call__: Any = _used
    __setattr__: Any = _used
    __setitem__: Any = _used
    __repr__: Any = __format__
    __iter__ = __len__ = __index__ = __float__ = __bool__


for _name in [*_OPERATORS.split(), "truediv"]:
    setattr(Unknown, f"__{_name}__", Unknown._used)
    setattr(Unknown, f"__r{_name}__", Unknown._used)


class StandIns:
    """Makes stand-ins, and notes whether any of them hid something that mattered."""

    def __init__(self, trust_numbers: bool) -> None:
        self.exact = True
        self._trust_numbers = trust_numbers

    def _hidden(self) -> None:
        self.exact = False

    def unknown(self) -> Any:
        self._hidden()
        return Unknown(self._hidden, _NOTHING.__getitem__)

    def tensor(self, example: Any) -> Any:
        """For a value that the graph computes. A tensor's dtype, device and fixed sizes show."""
        if not isinstance(example, torch.Tensor):
            return example if is_literal(example) else self.unknown()
        known: dict[str, Any] = {"dtype": example.dtype, "device": example.device}
        known |= {"ndim": example.ndim, "dim": example.dim}
        if is_literal(shape := example.shape):
            known |= {"shape": shape, "numel": shape.numel}
            known["size"] = lambda dim=None: shape if dim is None else shape[dim]
        return Unknown(self._hidden, known.__getitem__)

    def of(self, value: Any) -> Any:
        """For one of the program's own objects, which may be another by the time a check fails."""
        if is_error_class(value):
            self.exact &= value.__module__ == "builtins"
            return type(value.__name__, (_Raised,), {"real": value})
        if inspect.isroutine(value) or isinstance(value, type):
            return value if value in _PURE else self.unknown()
        self._hidden()
        if isinstance(value, torch.Tensor):
            return self.tensor(value)
        if isinstance(value, str) or (self._trust_numbers and is_literal(value)):
            return value
        return Unknown(self._hidden, lambda name: self.of(inspect.getattr_static(value, name)))

    def scope(self, real: dict[str, Any]) -> dict[str, Any]:
        """Globals that hand out a stand-in for each name."""
        stand_in = self.of

        class Scope(dict[str, Any]):
            def __missing__(self, name: str) -> Any:
                return stand_in(real[name] if name in real else vars(builtins)[name])

        return Scope(__builtins__={})

    def outline(self, run: Callable[[], object], guess: type[BaseException] | None) -> Outline:
        try:
            run()
        except (_Raised, AssertionError) as error:
            kind, args = getattr(error, "real", AssertionError), error.args
            self.exact &= not (error.__cause__ or vars(error))
        except Exception:  # A stand-in was not enough.
            return Outline(guess, (), exact=False)
        exact = self.exact and all(map(is_literal, args))
        return Outline(kind, tuple(a if is_literal(a) else str(a) for a in args), exact)


class _Raised(Exception):
    """Stands for an exception class, whose constructor may do anything."""

    real: type[BaseException]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args)
        vars(self).update(kwargs)
