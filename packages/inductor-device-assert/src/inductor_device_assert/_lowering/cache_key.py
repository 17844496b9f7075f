"""What compiled code depends on that Inductor's and AOTAutograd's caches would not hash."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch._decomp import decompositions
from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch.fx import GraphModule

from .._install.fingerprint import fingerprint
from .._install.patches import Patches
from .._ir.fx import all_nodes, name_of
from .._ir.place import Place
from . import client
from .state import protected_kinds, written_after_the_graph

_KEY = "inductor_device_assert"

_decomposed: ContextVar[tuple[str, ...]] = ContextVar("decomposed", default=())


class _CacheKey(CustomGraphModulePass):
    """Registered for a device that doesn't exist, so it is hashed and never run."""

    def __call__(self, gm: GraphModule) -> None:
        return None

    def uuid(self) -> object:
        protection = sorted(protected_kinds()), written_after_the_graph()
        return (
            fingerprint(),
            _decomposed.get(),
            repr(client.current.get()),
            protection,
        )


def register(patches: Patches) -> None:
    custom_backend_passes[_KEY] = _CacheKey()
    patches.on_undo(lambda: custom_backend_passes.pop(_KEY))


@contextmanager
def covering_decompositions(gm: GraphModule) -> Iterator[None]:
    """The asserts that decompositions will add don't exist yet, but their lines must count."""
    nodes = (node for node in all_nodes(gm) if name_of(node).partition(".")[0] in asserting_ops())
    token = _decomposed.set(tuple(str(Place.of(node.meta)) for node in nodes))
    try:
        yield
    finally:
        _decomposed.reset(token)


@functools.cache
def asserting_ops() -> set[str]:
    """The names of the ops whose decompositions assert, such as `one_hot`."""
    names = set()
    for name, function in vars(decompositions).items():
        is_python = inspect.isfunction(function) and inspect.isfunction(inspect.unwrap(function))
        if is_python and "_assert_async" in inspect.unwrap(function).__code__.co_names:
            names.add(name)
    return names
