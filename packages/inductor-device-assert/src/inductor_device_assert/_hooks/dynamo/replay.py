"""Compute again, in eager, the tensors that a failed check's message shows.

Keeping them instead would make every passing call write them to memory.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.nn.attention import _cur_sdpa_kernel_backends, sdpa_kernel
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ..graphs import all_nodes, calls, graphs, is_mutable
from ..ops import PLAIN, evidence, witness


class _Stop(Exception):
    pass


class Replay:
    """Takes the `evidence` nodes out of Dynamo's graph, and keeps a copy that has them."""

    def __init__(self, gm: GraphModule) -> None:
        inputs = [node.meta.get("example_value") for node in gm.graph.find_nodes(op="placeholder")]
        nodes = all_nodes(gm)
        tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
        self._gpus = list({tensor.device for tensor in tensors if tensor.is_cuda})
        on_gpus = [torch.cuda.default_generators[gpu.index] for gpu in self._gpus]
        self._generators = on_gpus or [torch.default_generator]
        self._written = [bool(getattr(value, "_version", 0)) for value in inputs]
        self.is_random = any(map(_is_random, nodes))
        # Only this rank would take part in a collective.
        may_communicate = any(map(_is_foreign, nodes)) or any(
            map(is_traceable_wrapper_subclass, tensors)
        )
        is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
        self._graph = _copy(gm) if is_alone or not may_communicate else None
        for module in graphs(gm):
            for node in calls(module.graph, evidence):
                module.graph.erase_node(node)
            module.recompile()

    def snapshot(self) -> list[torch.Tensor] | None:
        if self._gpus and torch.cuda.is_current_stream_capturing():
            return None
        return [generator.get_state() for generator in self._generators]

    def state(self, seeds: Any) -> Any:
        """What the call depends on, besides its arguments."""
        kind = "cuda" if self._gpus else "cpu"
        autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        return seeds, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast

    def run(self, arm: int, args: Sequence[Any], state: Any) -> tuple[Sequence[Any], bool]:
        """The arm's values if they were reached, and whether its check failed on them."""
        # The graph is left halfway, perhaps inside `no_grad`. Such state ends with its thread.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._run, arm, args, *state).result()

    def _run(
        self, arm: int, args: Sequence[Any], seeds: Any, grad: bool, inference: bool, autocast: Any
    ) -> tuple[Sequence[Any], bool]:
        found: Sequence[Any] = ()
        failed = False

        def on_evidence(number: int, condition: torch.Tensor, *values: Any) -> None:
            nonlocal found, failed
            if number == arm:
                found, failed = values, not condition
                if failed:
                    raise _Stop

        class UpToTheCheck(Interpreter):
            def run_node(self, node: Node) -> Any:
                if found:
                    raise _Stop
                return super().run_node(node)

        witness.set(on_evidence)
        with ExitStack() as stack, suppress(Exception):  # Out of memory, say: `?` must do.
            stack.enter_context(torch.random.fork_rng(self._gpus))
            stack.enter_context(sdpa_kernel(list(_cur_sdpa_kernel_backends())))
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(grad))
            stack.enter_context(torch.autocast(*autocast))
            for seed, generator in zip(seeds or (), self._generators, strict=False):
                generator.set_state(seed)
            if self._gpus:
                torch.cuda.set_device(self._gpus[0])
            if self._graph is not None:
                UpToTheCheck(self._graph).run(*self._copies(args))
        return found, failed

    def _copies(self, args: Sequence[Any]) -> list[Any]:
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
        elif _is_foreign(node) and not node.users and not _may_write(node.target):
            graph.erase_node(node)  # It is there for its effect on the world, which it has had.
    twin = _LazyGraphModule(gm, graph)
    for name, child in twin.named_children():
        if isinstance(child, GraphModule):
            setattr(twin, name, _copy(child))
    return twin


def _hold(condition: torch.Tensor, *_: Any) -> None:
    """In place of `_assert_async`, which on a GPU would trap."""
    if not condition:
        raise _Stop


def _overloads(op: Any) -> list[Any]:
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op]


def _is_foreign(node: Node) -> bool:
    is_op = isinstance(node.target, (OpOverload, OpOverloadPacket))
    return is_op and _overloads(node.target)[0].namespace not in ("aten", "prims", "device_assert")


def _may_write(op: Any) -> bool:
    return any(map(is_mutable, _overloads(op)))


def _is_random(node: Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
    op = getattr(torch.ops.aten, name, None) if node.op.startswith("call") else None
    overloads = _overloads(op) if isinstance(op, OpOverloadPacket) else []
    return "dropout" in name or any(torch.Tag.nondeterministic_seeded in o.tags for o in overloads)
