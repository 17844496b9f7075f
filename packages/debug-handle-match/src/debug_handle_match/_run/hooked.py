"""A candidate with `torch.ao`'s quantized layers, which can't be exported.

It runs in eager, and shows what its submodules take and return. Each of those stands for what the
submodule of the same name takes and returns in the reference.
"""

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from .._errors import InputError, blaming
from .._graph import ops
from .._graph.model import Model
from .._hooks.programs import flat_inputs, leaves
from .expose import ACTIVATIONS

#: A submodule's path, and whether it is the result rather than the argument.
Port = tuple[str, bool]


def has_quantized_layers(model: object) -> bool:
    homes = (type(m).__module__ for m in model.modules()) if isinstance(model, nn.Module) else ()
    return any(home.startswith("torch.ao.nn.") and ".quantized." in home for home in homes)


class Hooked:
    is_reference = False

    def __init__(self, reference: Model, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._outputs, self._inputs = reference.outputs, (args, kwargs)
        self._module, self._program = module, reference.program
        shapes: dict[Port, list[Any]] = defaultdict(list)
        self._call(lambda port, value: shapes[port].append(getattr(value, "shape", None)))
        #: Where each node's value is seen, and in which call.
        self._seen_at: dict[Node, tuple[Port, int]] = {}
        for port, nodes in sorted(_ports(reference), key=lambda found: not found[0][1]):
            if len(nodes) != len(shapes[port]):
                continue
            for call, (node, shape) in enumerate(zip(nodes, shapes[port], strict=True)):
                if node in reference.layouts and reference.layouts[node].shape == shape:
                    self._seen_at.setdefault(node, (port, call))
        ends = [node for node in self._outputs if isinstance(node, Node)]
        self.dtypes = {
            node: node.meta["val"].dtype if ops.is_tensor(node) else None
            for node in [*self._seen_at, *ends]
        }

    def run(self, nodes: Collection[Node]) -> dict[Node, Any]:
        wanted = {self._seen_at[node]: node for node in nodes if node in self._seen_at}
        calls: dict[Port, int] = defaultdict(int)
        values = {}

        def keep(port: Port, value: Any) -> None:
            if node := wanted.get((port, calls[port])):
                values[node] = _plain(value).clone()
            calls[port] += 1

        results, _ = self._call(keep)
        values |= zip(self._outputs, map(_plain, results), strict=True)
        return {node: values[node] for node in nodes}

    @contextmanager
    def untouched(self) -> Iterator[Callable[[], dict[Node, Any]]]:
        yield lambda: self.run([node for node in self._outputs if isinstance(node, Node)])

    def quantized(self, nodes: Collection[Node]) -> set[Node]:
        return {node for node in nodes if (dtype := self.dtypes[node]) and dtype.is_floating_point}

    def after_a_call(self) -> dict[str | int, torch.Tensor]:
        """Its buffers by name, and its inputs by position."""
        return self._call(lambda port, value: None)[1]

    def _call(self, look: Callable[[Port, Any], None]) -> tuple[list[Any], dict[str | int, Any]]:
        def hook(port: Port, module: nn.Module, *given: Any) -> None:
            tensors = [x for x in leaves(given[-1] if port[1] else given) if torch.is_tensor(x)]
            look(port, tensors[0] if len(tensors) == 1 else None)

        own, (args, kwargs) = copy.deepcopy((self._module, self._inputs))
        with ExitStack() as hooks, torch.no_grad(), blaming("the candidate fails on these inputs"):
            for path, module in own.named_modules():
                if path and not isinstance(module, nn.Identity):  # That has been fused away.
                    before, after = (functools.partial(hook, (path, x)) for x in (False, True))
                    hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(after))
            results = leaves(own(*args, **kwargs))
        if len(results) != len(self._outputs):
            raise InputError(
                f"the candidate has {len(results)} outputs,"
                f" and the reference has {len(self._outputs)}"
            )
        state: Any = (*own.named_buffers(), *enumerate(flat_inputs(self._program, args, kwargs)))
        return results, {key: x for key, x in state if torch.is_tensor(x)}


def _ports(model: Model) -> Iterator[tuple[Port, list[Node | None]]]:
    """For each call of each submodule, its argument and its result, if it has just one."""
    calls: dict[str, dict[str, set[Node]]] = defaultdict(lambda: defaultdict(set))
    for node in model.graph.nodes:
        stack = node.meta.get("nn_module_stack") if node.op == "call_function" else None
        for call, (path, _) in (stack or {}).items():
            calls[path][call].add(node)
    weights = model.specs.keys() - model.inputs

    def only(nodes: set[Node]) -> Node | None:
        found = [node for node in nodes - weights if ops.is_tensor(node)]
        is_known = len(found) == 1 and found[0].op == "call_function"
        return found[0] if is_known and found[0] not in model.memory.tangled else None

    for path, by_call in calls.items():
        runs = by_call.values()
        taken = [only({x for node in run for x in node.all_input_nodes} - run) for run in runs]
        made = [only({node for node in run if node.users.keys() - run}) for run in runs]
        yield (path, False), taken
        yield (path, True), [None if node is None or _may_be_fused(node) else node for node in made]


def _may_be_fused(node: Node) -> bool:
    """A quantized layer may include the norm and the activation that follow it."""
    return all(ops.name(user) in ("batch_norm", *ACTIVATIONS) for user in node.users)


def _plain(value: Any) -> Any:
    return value.dequantize() if getattr(value, "is_quantized", False) else value
