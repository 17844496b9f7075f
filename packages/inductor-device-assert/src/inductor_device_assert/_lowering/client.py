"""The two interfaces through which other code adds checks to the graphs that Inductor compiles.

Besides the check op, a client may use *flags*. A flag is a word of the record that a kernel sets if
a value holds a NaN or an infinity. That is no failure, but it can explain one.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch._inductor import ir
from torch.fx import GraphModule, Node

USER_OUTPUTS = "result_count"
"""In a forward graph's output's `meta`: how many outputs are not just saved for backward."""


class Instrument(Protocol):
    """Follows the lowering of one graph. Lowered values are Inductor's IR."""

    devices: list[torch.device]
    """Where its checks run."""
    flag_count: int

    def rewrite(self) -> None:
        """Add its checks to the graph."""

    def operands(self, node: Node, lowered: dict[Node, ir.TensorBox]) -> dict[Node, Any]:
        """Replacements for some of the node's lowered operands."""

    def result(self, node: Node, lowered: ir.TensorBox) -> Any:
        """What to use in place of the node's lowered result."""

    def module_lines(self) -> list[str]:
        """Python for the generated module, which defines its `_runtime.layout.Diagnosis`."""


class Client:
    """The default adds nothing. A client's `repr` is part of the compile caches' keys."""

    checks_writes = False
    """Whether it tests what is written to inputs, so that those writes should all come last."""

    def before_partition(self, joint: GraphModule) -> None:
        """Add check ops to the graph that holds both forward and backward."""

    def instrument(self, gm: GraphModule) -> Instrument | None:
        """This is called just before lowering, when every pattern has had its chance to match."""
        return None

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
