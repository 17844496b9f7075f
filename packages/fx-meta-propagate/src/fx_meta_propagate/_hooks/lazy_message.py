"""Get the text of a lazy message during export, without any of its side effects.

Stock torch calls the message of a `torch._check` only when the check fails, so a message may log,
count, or consume an iterator. It is therefore run on copies and read-only views of all that it can
reach. If it tries anything but reading and formatting, it fails, and the assert goes without it.
"""

import builtins
import functools
import inspect
import math
from enum import Enum
from numbers import Number
from types import CellType, FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode

from .._message import Check
from .._origin import is_user_file

_VALUES = (
    *(str, bytes, Number, Enum, range, slice, type(None)),
    *(torch.Size, torch.dtype, torch.device, torch.SymInt, torch.SymFloat, torch.SymBool),
)
_PURE_BUILTINS = (
    *(abs, all, any, bool, dict, divmod, enumerate, float, format, hex, int, isinstance, len, list),
    *(map, max, min, range, repr, reversed, round, set, sorted, str, sum, tuple, zip),
)
_PURE = {*map(id, _PURE_BUILTINS), *(id(f) for f in vars(math).values() if inspect.isbuiltin(f))}
_TENSOR_GETTERS = ("dim", "element_size", "ndimension", "numel", "size", "stride")


def evaluate_message(message: Any, shape_env: ShapeEnv) -> Check:
    """Call a lazy message now, in such a way that it can add no op, guard or symbol."""
    if not callable(message):
        return {"message": message} if isinstance(message, str) else {}
    code = getattr(message, "__code__", None)
    # The messages that torch defines inside its own functions only format, and there are many.
    is_torchs = code and "<locals>" in code.co_qualname and not is_user_file(code.co_filename)
    blocked = ("evaluate_sym_node", "guard_or_defer_runtime_assert")
    vars(shape_env).update(dict.fromkeys(blocked, _refuse))
    try:
        with torch._C.DisableTorchFunction(), disable_proxy_modes_tracing(), _NoOps():
            text = str((message if is_torchs else _view(message))())
    except Exception:  # It needs real values, or would have had an effect.
        return {}
    finally:
        for name in blocked:
            delattr(shape_env, name)
    return {"message": text, "symbolic": text not in getattr(code, "co_consts", ())}


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("a message can't do this while the model is being traced")


class _NoOps(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {})) if func.namespace == "prim" else _refuse()


def _view(value: Any) -> Any:
    """Something that reads like `value`, and through which nothing can be changed."""
    kind = type(value)
    if issubclass(kind, _VALUES) or kind is _ReadOnly or id(value) in _PURE:
        return value
    if kind in (list, tuple, set, frozenset):
        return kind(map(_view, value))
    if kind is dict:
        return {_view(key): _view(item) for key, item in value.items()}
    if kind is MethodType:
        return functools.partial(_view(value.__func__), _view(value.__self__))
    if kind is functools.partial:
        return functools.partial(_view(value.func), *_view(value.args), **_view(value.keywords))
    if kind is FunctionType:
        cells = tuple(CellType(_view(cell.cell_contents)) for cell in value.__closure__ or ())
        names = _Globals(value.__globals__)
        function = FunctionType(value.__code__, names, None, _view(value.__defaults__), cells)
        function.__kwdefaults__ = _view(value.__kwdefaults__)
        return function
    if value is type:
        return lambda of: _view(type(_target(of) if type(of) is _ReadOnly else of))
    return _ReadOnly(value)


class _Globals(dict[str, Any]):
    """Views of a function's global names. With no `__import__`, it can't get at the originals."""

    def __init__(self, names: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self.names = names

    def __missing__(self, name: str) -> Any:
        return _view(self.names[name] if name in self.names else getattr(builtins, name))


def _target(view: "_ReadOnly") -> Any:
    return object.__getattribute__(view, "target")


class _ReadOnly:
    """An object that can be read and printed, but not called, assigned to or iterated over."""

    def __init__(self, target: Any) -> None:
        object.__setattr__(self, "target", target)

    def __getattribute__(self, name: str) -> Any:
        target = _target(self)
        found = inspect.getattr_static(target, name, None)
        if isinstance(found, property | functools.cached_property):
            getter = found.fget if isinstance(found, property) else found.func
            if not isinstance(target, torch.Tensor) or _is_users(getter):
                return _view(getter)(self)
        if name in _TENSOR_GETTERS and isinstance(target, torch.Tensor):
            return getattr(target, name)
        return getattr(target, name) if name == "__class__" else _view(getattr(target, name))

    def __repr__(self) -> str:
        return _refuse() if isinstance(_target(self), torch.Tensor) else _special(self, "__repr__")

    def __str__(self) -> str:
        method: Any = type(_target(self)).__str__
        return repr(self) if method is object.__str__ else _special(self, "__str__")

    def __len__(self) -> int:
        target = _target(self)
        return target.shape[0] if isinstance(target, torch.Tensor) else _special(self, "__len__")

    def __getitem__(self, index: Any) -> Any:
        target = _target(self)
        # Indexing a defaultdict adds to it, and indexing a dataset reads a file.
        if hasattr(target, "__missing__") or not isinstance(target, tuple | dict | torch.nn.Module):
            _refuse()
        return _special(self, "__getitem__", index)

    __setattr__ = __delattr__ = __iter__ = __bool__ = __eq__ = _refuse


def _is_users(function: Any) -> bool:
    return isinstance(function, FunctionType) and is_user_file(function.__code__.co_filename)


def _special(view: _ReadOnly, name: str, *args: Any) -> Any:
    """Call a special method that only reads, if it is Python's or torch's. A user's may not."""
    method = getattr(type(_target(view)), name)
    return _view(method)(view, *args) if _is_users(method) else _view(method(_target(view), *args))
