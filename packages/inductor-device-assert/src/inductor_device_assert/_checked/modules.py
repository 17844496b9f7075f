"""Name modules as `named_modules()` does from the root, and find those that are running."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import compress
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, ref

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


class Facts(NamedTuple):
    """About an outermost module. Finding them takes too long to do on each call."""

    has_parameters: bool
    modules: list[ref[nn.Module]]
    buffers: list[Any]
    """The `_buffers` of each of those."""
    lengths: list[tuple[ref[Any], int]]
    """Of the containers, whose `insert` calls no registration hook."""
    paths: dict[int, str]
    """By id, so as not to keep the module alive."""
    obstacle: str | None
    """Why it can't run again."""

    def with_buffers(self) -> list[nn.Module]:
        return [m for each in compress(self.modules, self.buffers) if (m := each()) is not None]


_facts: WeakKeyDictionary[nn.Module, Facts] = WeakKeyDictionary()
_described: WeakSet[nn.Module] = WeakSet()
"""The modules inside those."""


def facts(module: nn.Module) -> Facts:
    known = _facts.get(module)
    if known is None or any(len(each() or ()) != length for each, length in known.lengths):
        weights, inner = list(module.parameters()), paths(module)
        is_shared = any(hasattr(x, "device_mesh") or hasattr(x, "_fsdp_flattened") for x in weights)
        is_shared |= any(isinstance(m, nn.SyncBatchNorm) for m in inner)
        buffers = [isinstance(m._buffers, dict) and m._buffers for m in inner]
        lengths = [(ref(m), len(m)) for m in inner if isinstance(m, (nn.Sequential, nn.ModuleList))]
        obstacle = "it would need the other ranks" if is_shared else None
        _described.update(inner)
        by_id = {id(m): path for m, path in inner.items()}
        known = _facts[module] = Facts(
            bool(weights), list(map(ref, inner)), buffers, lengths, by_id, obstacle
        )
    return known


def forget_facts(changed: nn.Module | None = None) -> None:
    if changed is None or changed in _described:
        _facts.clear()
