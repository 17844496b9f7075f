"""Make chosen nodes of a model into outputs, and run it on a backend."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from copy import deepcopy
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Node

from .._errors import BackendError, blaming
from .._graph import ops
from .._graph.model import Model, clone, copy_module, is_returned
from .._hooks.dispatch import is_dense
from .._hooks.programs import Noted, leaves, map_tensors, rebuild
from ..backends import Backend

ACTIVATIONS = {"clamp", "hardtanh", "relu", "relu6"}


def unexposable(model: Model) -> dict[Node, str]:
    """The tensors that must stay inside the model, each with the reason."""
    live, reasons = model.live(), {}
    for node in reversed(model.graph.nodes):
        if node not in live:
            reasons[node] = "no output depends on it"
        elif _undefined(node, model):
            reasons[node] = "it may hold uninitialized memory"
        elif node in model.casts:
            reasons[node] = "autocast implies it"
        elif _is_weight(node, model):
            reasons[node] = "it only prepares a weight"
        elif _inside_quantized_op(node):
            reasons[node] = "exposing it would undo the quantization of its op"
    for output in model.outputs:
        reasons.pop(output, None)
    return reasons


def lowering(
    model: Model, backend: Backend, exposed: Collection[Node]
) -> tuple[Callable[[], Noted], list[Any]]:
    """A job that runs the backend, and the nodes whose values it gives: outputs, then `exposed`."""
    module, copies = copy_module(model.module)
    end, outputs = module.graph.output_node(), model.outputs
    returned = set(outputs)
    extra = [node for node in exposed if node not in returned]
    memory, later = model.memory, model.written_back()
    taps = [_tap(copies[n], n in memory.overwritten or memory.base[n] in later) for n in extra]
    end.args = ((*leaves(end.args[0]), *taps),)
    old = model.program.graph_signature
    plain: dict[str, Any] = {"kind": OutputKind.USER_OUTPUT, "target": None}
    specs = [dataclasses.replace(s, **plain) if is_returned(s) else s for s in old.output_specs]
    specs += [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(tap.name), None) for tap in taps]
    specs = [
        _renamed(spec, result) for spec, result in zip(specs, leaves(end.args[0]), strict=True)
    ]
    module.recompile()

    # The backend gets its own copy of whatever a run may change.
    changed = {model.memory.base[n] for reads in model.memory.writes.values() for n in reads}
    state = {
        spec.target: deepcopy(model.values[node])
        for node, spec in model.specs.items()
        if spec.target and (spec.kind == InputKind.BUFFER or node in changed)
    }
    inputs = deepcopy([model.values[node] for node in model.inputs])
    signature = ExportGraphSignature(deepcopy(old.input_specs), deepcopy(specs))
    program = rebuild(model.program, module, signature, state, inputs)
    wanted = outputs + extra
    return functools.partial(_run, backend, program, inputs, len(wanted)), wanted


def _run(backend: Backend, program: ExportedProgram, inputs: list[Any], count: int) -> Noted:
    with blaming("the backend failed", BackendError), torch.no_grad():
        returned = backend(program, inputs)
        results = leaves(list(returned) if isinstance(returned, Noted) else returned)
    if len(results) != count:
        raise BackendError(f"the backend returned {len(results)} values, not {count}")
    values = Noted(map_tensors(_compact, results))
    values.notes = getattr(returned, "notes", ())
    return values


def _compact(value: torch.Tensor) -> torch.Tensor:
    """A view would take all of its base along to another process."""
    is_whole = is_dense(value) and value.untyped_storage().nbytes() <= value.nbytes
    return value.detach() if is_whole else value.detach().clone()


def _tap(node: Node, overwritten: bool) -> Node:
    with node.graph.inserting_after(node):
        # A delegate takes in the dequantize before each quantized op, so it needs a twin.
        if ops.dequantizes(node):
            return node.graph.node_copy(node)
        return clone(node, f"{node.name}_exposed") if overwritten else node


def _renamed(spec: OutputSpec, result: Any) -> OutputSpec:
    if not isinstance(result, Node):
        return spec
    return dataclasses.replace(spec, arg=dataclasses.replace(spec.arg, name=result.name))


def _undefined(node: Node, model: Model) -> bool:
    """Whether `node` shows memory from `empty` that it is not known to have filled."""
    step = node if ops.is_uninitialized(model.memory.base[node]) else None
    while step and not (ops.name(step) in ("copy", "fill", "zero") or ops.is_random(step)):
        if ops.is_uninitialized(step):
            return True
        step = ops.aliased(step)
    return False


def _is_weight(node: Node, model: Model) -> bool:
    """Backends pack a weight only if they can see through its transposes and dequantization."""
    while node.op != "placeholder":
        rearranges = ops.aliased(node) and node not in model.memory.writes
        copies = ops.name(node).endswith("_copy") and len(node.all_input_nodes) == 1
        if not (rearranges or copies or ops.quantizes(node) or ops.dequantizes(node)):
            return False
        node = node.all_input_nodes[0]
    return model.specs[node].kind != InputKind.USER_INPUT


def _inside_quantized_op(node: Node) -> bool:
    if ops.quantizes(ops.producer(node)):
        return True
    if ops.dequantizes(node):  # A scale that is computed at run time belongs to the next op.
        return any(read.op != "placeholder" for read in node.all_input_nodes[1:])
    if len(node.users) == 1 and ops.name(user := next(iter(node.users))) in ACTIVATIONS:
        node = user
    return bool(node.users) and all(
        ops.quantizes(user) and len(user.all_input_nodes) == 1 and ops.is_tensor(user)
        for user in node.users
    )
