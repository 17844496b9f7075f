"""Name modules as `named_modules()` does from the root, and find those that are running."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType

from torch import nn
from torch._dynamo import OptimizedModule

from .._ir.place import Place, is_library

# By id, since the code that Dynamo generates has no hash.
_MODULE_CALLS = {id(nn.Module._call_impl.__code__), id(nn.Module._wrapped_call_impl.__code__)}


def unwrapped(module: nn.Module) -> nn.Module:
    """The user's own model, under torch's wrappers."""
    if isinstance(module, OptimizedModule):
        return unwrapped(module._orig_mod)
    is_parallel = isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel))
    return unwrapped(module.module) if is_parallel else module  # type: ignore[arg-type]


def frames(stop: FrameType | None = None) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not stop:
        yield frame
        frame = frame.f_back


def running(stop: FrameType | None = None) -> Iterator[nn.Module]:
    """From the innermost outwards."""
    return (frame.f_locals["self"] for frame in frames(stop) if id(frame.f_code) in _MODULE_CALLS)


def outermost() -> nn.Module | None:
    modules = list(running())
    return unwrapped(modules[-1]) if modules else None


_is_users: dict[str, bool] = {}


def users_line(stop: FrameType | None = None) -> Place | None:
    for frame in frames(stop):
        filename = frame.f_code.co_filename
        if (is_users := _is_users.get(filename)) is None:
            is_plumbing = filename.endswith(("contextlib.py", "functools.py"))
            is_users = _is_users[filename] = not (is_library(filename) or is_plumbing)
        if is_users:
            return Place(filename, frame.f_lineno)
    return None


def paths(root: nn.Module | None) -> dict[nn.Module, str]:
    return {module: path for path, module in root.named_modules()} if root is not None else {}
