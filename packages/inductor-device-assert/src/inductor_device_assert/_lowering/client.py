"""How other code adds checks to the graphs that Inductor compiles."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch._inductor.output_code import CompiledFxGraph
from torch.fx import GraphModule

USER_OUTPUTS = "result_count"
"""In a forward graph's output's `meta`: how many outputs are not just saved for backward."""


class Client:
    """The default adds nothing. A client's `repr` is part of the compile caches' keys."""

    call_finder = "find_call = None"
    """Python for a module with automatic checks, which defines `Graph`'s `find_call`."""
    checks_writes = False
    """Whether it tests what is written to inputs, so that those writes should all come last."""

    def before_partition(self, joint: GraphModule) -> None:
        """Add check ops to the graph that holds both forward and backward."""

    def before_lowering(self, gm: GraphModule) -> None:
        """Add check ops to forward or backward, when every pattern has had its chance to match."""

    def after_lowering(self, compiled: CompiledFxGraph, gm: GraphModule) -> None:
        """Attributes that are set on `compiled` here are kept by the caches."""

    def loaded(self, compiled: CompiledFxGraph) -> None:
        """This is called for a graph from a cache too."""

    @contextmanager
    def active(self) -> Iterator[None]:
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)

    def __repr__(self) -> str:
        return "Client()"


current = ContextVar("client", default=Client())  # noqa: B039
