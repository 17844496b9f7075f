"""What a call has done by the time it reaches a check, and whether it could all be done again.

A graph that fails changes nothing: its writes to inputs are skipped, and Dynamo changes Python
objects only after the graph has returned. So where eager would have changed something by then,
the frame has to run a second time. Some ops stand in the way of that.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.symbolic_convert import InstructionTranslatorBase as Translator
from torch._dynamo.utils import run_node
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import GraphModule, Node, map_arg
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._ir.fx import all_nodes, named
from .._ir.shards import is_sharded

_PURE_NAMESPACES = ("aten", "prims", "device_assert", "quantized", "profiler")
_PURE_MODULES = ("torch", "_operator", "operator", "builtins", "math", __name__.partition(".")[0])
_PURE_HIGHER_ORDER = ("tag_activation", "wrap", "autograd_function", "flex", "invoke_subgraph")
_PURE_HIGHER_ORDER += ("cond", "while_loop", "map", "scan", "associative_scan")  # type: ignore[assignment]
# These write to a tensor without counting it in the tensor's version.
_SILENT_WRITERS = ("batch_norm", "instance_norm", "_get_data_attr", "fake_quant", "accumulate_grad")
_OVERWRITES = ("setitem", "index_put_", "index_copy_", "index_fill_", "copy_", "fill_", "zero_")
_MAY_DRAW = ("dropout", "gumbel", "attention", "rrelu", "fractional")


class Effects:
    """Each question is about the nodes traced so far."""

    def __init__(self, root: Translator, is_split: bool) -> None:
        self._root, self._is_split = root, is_split
        self._grad_was_enabled = torch.is_grad_enabled()
        self._seen: set[Node] = set()
        self._maybe_random: list[Node] = []
        self._kept: set[torch.UntypedStorage] = set()
        self._writes_silently = False
        self._custom_op = self._obstacle = ""
        self.drops_log = False
        """Whether an inlined function has called one of `reorderable_logging_functions`."""

    def pending(self) -> str:
        """What eager would have changed that a failed graph does not, besides tensors."""
        output, root = self._root.output, self._root
        effects = output.side_effects
        if any(variable.source is not None for variable in effects._get_modified_vars()):
            return "a change to a Python object"
        logs = root.debug_locals or self.drops_log
        if effects.tensor_hooks or logs or vars(output).get("local_generators"):
            return "a hook, a log message or a generator"
        is_scoped = any(tx.block_stack for tx in output._current_tx)
        is_switched = torch.is_grad_enabled() != self._grad_was_enabled and not is_scoped
        return "a change of grad mode" if is_switched else ""

    def custom_op(self) -> str:
        """An op that torch takes to have no effect but its result and the writes it declares."""
        self._scan()
        return self._custom_op

    def obstacle(self) -> str:
        """What must not or can't run a second time."""
        self._scan()
        if self._root.output.package is not None:
            return "precompiled code"
        if compiled_autograd.in_compiled_autograd_region:
            return "compiled autograd"
        if self._is_split and self.writes():  # The parts before the check have finished.
            return "a graph that DistributedDataParallel splits"
        return self._obstacle

    def draws(self) -> bool:
        """Whether a second run would compute with other random numbers."""
        self._scan()
        while self._maybe_random and not self._draws(self._maybe_random[-1]):
            self._maybe_random.pop()
        return bool(self._maybe_random)

    def writes(self) -> int:
        """How many writes to inputs a failed graph may skip. A silent one counts as several."""
        self._scan()
        inputs = self._root.output.root_tracer.graph.find_nodes(op="placeholder")
        written = (x for x in map(_example, inputs) if torch.is_tensor(x) and x._version)
        counted = sum(x._version for x in written if x.untyped_storage() not in self._kept)
        return counted + 2 * self._writes_silently

    def reads_what_it_overwrites(self) -> bool:
        """Whether an input is read and then overwritten. If only a message needs what was read,
        Inductor never sees the read, and would take the write for one that can be repeated."""
        for node in self._root.output.root_tracer.graph.find_nodes(op="placeholder"):
            if not (torch.is_tensor(x := _example(node)) and x._version):
                continue
            reads: list[Node] = []
            overwrites, aliases = [], [node]
            for alias in aliases:
                for user in alias.users:
                    if _name(user) in _OVERWRITES and user.args[0] is alias:
                        overwrites.append(user)
                    elif torch.is_tensor(y := _example(user)):
                        is_view = y.untyped_storage() is x.untyped_storage()
                        (aliases if is_view and user not in aliases else reads).append(user)
            if reads and overwrites and min(reads) < max(overwrites):
                return True
        return False

    def _scan(self) -> None:
        for node in self._new_nodes():
            op, name = node.target, _name(node)
            self._writes_silently |= any(word in name for word in _SILENT_WRITERS)
            if isinstance(op, OpOverloadPacket):
                op = getattr(op, op.overloads()[0])
            if is_sharded(_example(node)):
                self._obstacle = "DTensors, which may need the other ranks"
            elif node.op == "call_function" and not _is_pure(op, name):
                self._note_foreign(node, op, name)
            elif node.op.startswith("call") and _may_draw(name):
                self._maybe_random.append(node)

    def _new_nodes(self) -> Iterator[Node]:
        output = self._root.output
        for tracer in output.tracers:
            for node in takewhile(
                lambda node: node not in self._seen, reversed(tracer.graph.nodes)
            ):
                self._seen.add(node)
                body = output.nn_modules.get(str(node.target)) if node.op == "get_attr" else None
                yield from all_nodes(body) if isinstance(body, GraphModule) else [node]

    def _note_foreign(self, node: Node, op: Any, name: str) -> None:
        self._custom_op = f"the op {name}"
        is_for_effect = "print" in name
        if isinstance(op, OpOverload):
            # Inductor runs such an op on the input itself, so its write outlasts a failure.
            given = named(op, *map_arg((node.args, node.kwargs), _example))
            written = tree_leaves([given.get(a.name) for a in op._schema.arguments if a.is_write])
            self._kept.update(x.untyped_storage() for x in written if torch.is_tensor(x))
            has_effects = torch._higher_order_ops.effects.has_effects(op)
            is_for_effect = has_effects or not (op._schema.returns or written)
        # Only this rank would take part in a collective, and any op might hold one.
        if is_for_effect or (
            torch.distributed.is_available() and torch.distributed.is_initialized()
        ):
            self._obstacle = self._custom_op

    def _draws(self, node: Node) -> bool:
        """Dropout and attention are in most graphs, but usually draw nothing."""
        if _name(node).endswith("_"):
            return True
        args, kwargs = map_arg((node.args, node.kwargs), _example)
        with self._root.output.fake_mode, _FindDraws() as mode:
            run_node(self._root.output, node, args, kwargs, None)
        return mode.draws


class _FindDraws(TorchDispatchMode):
    draws = False

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            rate = named(op, args, kwargs or {}).get("dropout_p", 0)
            self.draws |= "attention" not in op.__name__ or bool(rate)
        return op(*args, **(kwargs or {}))


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _is_pure(op: Any, name: str) -> bool:
    if isinstance(op, OpOverload):
        return op.namespace in _PURE_NAMESPACES and "print" not in name
    if isinstance(op, HigherOrderOperator):
        return name.startswith(_PURE_HIGHER_ORDER)
    module = getattr(op, "__module__", None) or "torch"
    return module.partition(".")[0] in _PURE_MODULES and not module.startswith("torch.distributed")


def _may_draw(name: str) -> bool:
    op = getattr(torch.ops.aten, name, None)
    overloads = [getattr(op, o) for o in op.overloads()] if isinstance(op, OpOverloadPacket) else []
    is_seeded = any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)
    return is_seeded or (any(word in name for word in _MAY_DRAW) and not name.startswith("flex"))
