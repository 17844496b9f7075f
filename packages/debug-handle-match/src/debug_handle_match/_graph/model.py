"""A private copy of an exported program, in the form that the other steps work on."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, OutputSpec
from torch.fx import GraphModule, Node

from .. import _files
from .._errors import InputError, blaming
from .._hooks.programs import flat_inputs
from . import ops
from .blocks import open_blocks
from .memory import Memory


class Model:
    """The graph with its blocks opened, and a node of its own for each output."""

    def __init__(self, program: ExportedProgram, *, as_is: bool = False) -> None:
        self.program = program
        self.module, copies = copy_module(program.graph_module)
        self.graph = self.module.graph
        stands_for, casts = ({}, []) if as_is else open_blocks(self.module)
        #: Our node for each node of the program.
        self.copies = {old: stands_for.get(new, new) for old, new in copies.items()}
        #: The nodes that autocast implies, and the program does not have.
        self.casts = set(casts)
        #: The names that a block's results have outside it.
        self.aliases = {
            stands_for[n]: n.name for n in copies.values() if n in stands_for and ops.is_tensor(n)
        }
        placeholders = self.graph.find_nodes(op="placeholder")
        self.specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
        self.inputs = [n for n, spec in self.specs.items() if spec.kind == InputKind.USER_INPUT]
        self.memory = Memory(self.graph)
        if not as_is and self._separate_outputs():
            self.memory = Memory(self.graph)
        self.order = {node: index for index, node in enumerate(self.graph.nodes)}
        #: The value of each placeholder, once `bind` has been called.
        self.values: dict[Node, Any] = {}
        #: By name, a reader for each weight that is left on disk until an op needs it.
        self.readers: Mapping[str, Callable[[], torch.Tensor]] = {}
        #: For each node that has run, a tensor on the meta device with its shape and strides.
        self.layouts: dict[Node, torch.Tensor] = {}
        #: In a graph that we traced, the call that each op comes from.
        self.origins: dict[Node, Any] = {}
        #: In a joint program, the nodes that only its gradients need.
        self.backward = self._backward()

    @property
    def outputs(self) -> list[Any]:
        """What the user gets back: nodes, and the odd constant."""
        return self.returned(self._results())

    def returned(self, results: Sequence[Any]) -> list[Any]:
        """Those of the graph's `results` that are outputs."""
        pairs = zip(results, self.program.graph_signature.output_specs, strict=True)
        return [result for result, spec in pairs if is_returned(spec)]

    def value(self, placeholder: Node) -> Any:
        reader = self.readers.get(self.specs[placeholder].target or "")
        return reader() if reader else self.values[placeholder]

    def values_in_order(self) -> list[Any]:
        return [self.values[node] for node in self.specs]

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], *, cast: bool = False) -> None:
        """Give each placeholder its value. `cast` lets a candidate's floats change precision."""
        with blaming(f"the inputs don't fit the {'candidate' if cast else 'program'}"):
            given = flat_inputs(self.program, args, kwargs)
        for node, value in zip(self.inputs, given, strict=True):
            self.values[node] = _fit(node, value, cast) if ops.is_tensor(node) else value
        state = self.program.constants | self.program.state_dict
        for node, spec in self.specs.items():
            if node not in self.values:
                self.values[node] = state[spec.target] if spec.target else torch.empty(0)

    def state_updates(self) -> list[Node]:
        """The last write to each input or buffer, or in a functional graph, its new value."""
        nodes = {*self.written_back().values(), *self.memory.lasting_writes}
        return sorted(nodes, key=self.order.__getitem__)

    def written_back(self, results: Sequence[Any] | None = None) -> dict[Node, Any]:
        """By placeholder, which of a functional graph's `results` is its new value."""
        named = {spec.target or spec.arg.name: node for node, spec in self.specs.items()}
        pairs = zip(
            self.program.graph_signature.output_specs, results or self._results(), strict=True
        )
        return {named[s.target or ""]: x for s, x in pairs if s.kind.name.endswith("_MUTATION")}

    def live(self) -> set[Node]:
        """The nodes on which an output, or a write to an input or buffer, depends."""
        found = {self.graph.output_node()} | self.memory.lasting_writes
        for node in reversed(self.graph.nodes):
            if node in found:
                found.update(self.memory.needs(node))
        return found

    def _backward(self) -> set[Node]:
        results = list(zip(self._results(), self.program.graph_signature.output_specs, strict=True))
        if not any(spec.kind == OutputKind.LOSS_OUTPUT for _, spec in results):
            return set()
        forward = {node for node, spec in results if not spec.kind.name.startswith("GRADIENT")}
        for node in reversed(self.graph.nodes):
            if node in forward:
                forward.update(node.all_input_nodes)
        return set(self.graph.nodes) - forward

    def _results(self) -> list[Any]:
        return list(self.graph.output_node().args[0])  # type: ignore[arg-type]

    def _separate_outputs(self) -> bool:
        """Copy each output that is an input, a repeat, or has changed since its op ran."""
        results, end, seen = self._results(), self.graph.output_node(), set()
        for index, spec in enumerate(self.program.graph_signature.output_specs):
            node = results[index]
            if is_returned(spec) and isinstance(node, Node):
                shared = node.op == "placeholder" or node in seen or node in self.memory.tangled
                if shared and ops.is_tensor(node):
                    with self.graph.inserting_before(end):
                        results[index] = clone(node, f"output_{index}")
                seen.add(node)
        changed = results != self._results()
        end.args = (tuple(results),)
        return changed


def is_returned(spec: OutputSpec) -> bool:
    """A joint program returns its loss and gradients too."""
    return spec.kind.name.startswith(("USER_OUTPUT", "LOSS", "GRADIENT"))


def inputs(
    reference: object, args: Any, kwargs: Mapping[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inputs as given, or else those that were saved with the reference."""
    if args is None and kwargs is None:
        if not isinstance(reference, ExportedProgram) or reference.example_inputs is None:
            raise InputError("the reference has no example inputs, so they must be given")
        args, kwargs = reference.example_inputs
    if isinstance(args, str | os.PathLike):
        args = _files.inputs(Path(args).expanduser())
    if isinstance(reference, ExportedProgram) or isinstance(args, np.ndarray):
        args, kwargs = _files.tensors((dict(args) if isinstance(args, Mapping) else args, kwargs))
    if isinstance(args, Mapping):  # As from a tokenizer.
        args, kwargs = (), {**args, **(kwargs or {})}
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, tuple | list | None):
        raise InputError(f"args must be a tuple, a tensor or a dict, not {type(args).__name__}")
    return tuple(args or ()), dict(kwargs or {})


def copy_module(module: GraphModule) -> tuple[GraphModule, dict[Node, Node]]:
    """A copy that can be edited, and each node's copy. Subgraphs are copied too."""
    duplicate = copy.deepcopy(module)
    copies = dict(zip(module.graph.nodes, duplicate.graph.nodes, strict=True))
    for old, new in copies.items():
        new.name = old.name  # Copying renames a node that shadows a builtin, such as `input`.
    return duplicate, copies


def clone(node: Node, name: str) -> Node:
    """A new node that holds what `node` holds at the graph's insertion point."""
    held = node.graph.create_node("call_function", torch.ops.aten.clone.default, (node,), name=name)
    held.meta = {key: value for key, value in node.meta.items() if key in _INHERITED}
    return held


_INHERITED = ("val", "stack_trace", "nn_module_stack", "torch_fn", "custom")


def _fit(node: Node, value: Any, cast: bool) -> torch.Tensor:
    wanted = node.meta["val"]
    if cast and value.is_floating_point() and wanted.is_floating_point():
        value = value.to(wanted.dtype)
    if cast:
        value = value.to(wanted.device)
    if (value.dtype, value.device.type) != (wanted.dtype, wanted.device.type):
        raise InputError(
            f"the inputs don't fit the program: {node.name} is {value.dtype} on {value.device},"
            f" but was exported as {wanted.dtype} on {wanted.device}"
        )
    return value.detach()
