"""Compute again, op by op, the tensors that a failed check's message shows.

This serves where the frame can't run a second time, as inside `deferred()`. Keeping the tensors
instead would make every passing call write them to memory.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from threading import Thread
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.nn.attention import _cur_sdpa_kernel_backends, sdpa_kernel

from .._ir.op import PLAIN

_listener: ContextVar[Callable[..., None]] = ContextVar("listener", default=lambda *_: None)


@torch.fx.node.has_side_effect
def evidence(number: int, condition: torch.Tensor, *values: object) -> None:
    """Stands before a check in Dynamo's graph, with the values that its message shows."""
    _listener.get()(number, condition, *values)


class _Stop(Exception):
    pass


class Recomputer:
    """A copy of Dynamo's graph, whose `evidence` nodes hand over what each message shows."""

    def __init__(self, gm: GraphModule) -> None:
        inputs = [node.meta.get("example_value") for node in gm.graph.find_nodes(op="placeholder")]
        self._gpu = next((x.device for x in inputs if torch.is_tensor(x) and x.is_cuda), None)
        self._written = [bool(getattr(value, "_version", 0)) for value in inputs]
        self._graph = _copy(gm)
        # Dynamo's guards hold these the same for every call.
        kind = "cuda" if self._gpu else "cpu"
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._grad = torch.is_grad_enabled()

    def run(self, number: int, args: Sequence[object]) -> Sequence[Any] | None:
        """The values that a check shows, if it fails on them again."""
        reached: list[Sequence[Any]] = []
        failed: list[Sequence[Any]] = []

        def on_evidence(which: int, condition: torch.Tensor, *values: object) -> None:
            if which == number:
                reached.append(values)
                if not condition:
                    failed.append(values)

        class UpToTheCheck(Interpreter):
            def run_node(self, node: Node) -> Any:
                if reached:
                    raise _Stop
                return super().run_node(node)

        def run() -> None:
            _listener.set(on_evidence)
            torch.set_grad_enabled(self._grad)
            with (
                suppress(Exception),  # Without the memory for it, say, the message shows `?`.
                torch.cuda.device(self._gpu or -1),
                torch.autocast(*self._autocast),
                sdpa_kernel(list(_cur_sdpa_kernel_backends())),
            ):
                UpToTheCheck(self._graph).run(*self._copies(args))

        # The graph is left halfway, perhaps inside `no_grad`. Such state ends with its thread.
        with suppress(RuntimeError):  # Python 3.12.0 to 3.12.2 start none once main has ended.
            (thread := Thread(target=run)).start()
            thread.join()
        return failed[0] if failed else None

    def _copies(self, args: Sequence[object]) -> list[Any]:
        """Arguments that can be written to. Batch norm writes to buffers and does not say so."""
        memo: dict[int, Any] = {}
        copies = []
        for arg, written in zip(args, self._written, strict=True):
            if isinstance(arg, torch.Tensor) and (
                written or not (arg.requires_grad or isinstance(arg, torch.nn.Parameter))
            ):
                memo[-len(memo) - 1] = plain = arg.detach()
                duplicate = copy.deepcopy(plain, memo)  # Views of one tensor remain so.
                arg = duplicate.requires_grad_().clone() if arg.requires_grad else duplicate
            copies.append(arg)
        return copies


def _copy(gm: GraphModule) -> GraphModule:
    graph = Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    for node in graph.nodes:
        node.meta = {}
        if node.target in PLAIN:
            node.target = _hold
    twin = _LazyGraphModule(gm, graph)
    for name, child in twin.named_children():
        if isinstance(child, GraphModule):
            setattr(twin, name, _copy(child))
    return twin


def _hold(condition: torch.Tensor, *_: object) -> None:
    """In place of `_assert_async`, which on a GPU would trap."""
    if not condition:
        raise _Stop
