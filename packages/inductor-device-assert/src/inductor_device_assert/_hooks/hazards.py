"""Which ops could do harm if they ran after a failed assert, on the data that failed it."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from .._conditions import packet

aten = torch.ops.aten

_TORCH_NAMESPACES = {"aten", "prims", "inductor", "quantized", "onednn", "mkldnn", "mkl"}
_TORCH_NAMESPACES |= {"_c10d_functional", "_dtensor", "streams", "profiler", "rngprims"}

# ATen names its index arguments consistently, and 0 is a valid value for them all.
_INDEX_ARGUMENTS = {"index", "indices", "offsets", "offset2bag", "sorter", "target", "targets"}

# Integer division by zero kills a CPU process.
_DIVISIONS = {aten.div, aten.floor_divide, aten.fmod, aten.remainder, torch.ops.prims.div}
_DIVISIONS |= {torch.ops.prims.fmod, torch.ops.prims.remainder}

# ATen's kernels assert that these arguments are probabilities or rates.
_PROBABILITIES = {
    aten.bernoulli: "p",
    aten.bernoulli_: "p",
    aten.binary_cross_entropy: "self",
    aten.multinomial: "self",
    aten.poisson: "self",
}

# These check their inputs against each other, so no fixed value is safe.
_SELF_CHECKING = {aten.masked_scatter, aten.repeat_interleave, aten.segment_reduce}


def unsafe_operands(node: Node, from_data: set[Node]) -> dict[Node, float]:
    """The operands whose contents can crash the op, each with a value that can't."""
    op: Any = node.target
    if getattr(op, "namespace", None) not in _TORCH_NAMESPACES:
        return {}
    unsafe: dict[Node, float] = {}
    written: list[Node] = []
    for position, parameter in enumerate(op._schema.arguments):
        given = (
            node.args[position] if position < len(node.args) else node.kwargs.get(parameter.name)
        )
        for operand in given if isinstance(given, (list, tuple)) else [given]:
            if not (isinstance(operand, Node) and operand in from_data):
                continue
            tensor: Any = operand.meta.get("val")
            if parameter.is_write:
                written.append(operand)
            elif parameter.name in _INDEX_ARGUMENTS and is_integer(tensor):
                if tensor.dtype != torch.uint8:  # That is a mask.
                    unsafe[operand] = 0
            elif position == 1 and is_division(node) and is_integer(tensor):
                unsafe[operand] = 1
            elif parameter.name == _PROBABILITIES.get(packet(node)) and torch.is_tensor(tensor):
                unsafe[operand] = 0.5
    return {operand: value for operand, value in unsafe.items() if operand not in written}


def arguments(node: Node) -> dict[str, Any]:
    """The arguments that an ATen op was given, by name."""
    op: Any = node.target
    names = (argument.name for argument in op._schema.arguments)
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


def can_run_unasked(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the op, on any data, neither crashes nor draws a random number."""
    schema, tags = op._schema, op.tags
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    operands = tree_leaves([given.get(name) for name in _INDEX_ARGUMENTS])
    is_quotient = op.overloadpacket in _DIVISIONS and op is not aten.div.Tensor
    if is_quotient and not (isinstance(args[1], (int, float)) and args[1]):
        operands += [args[0]] if not torch.is_tensor(args[1]) else [args[1]]
    return not (
        op.namespace not in ("aten", "prim", "prims")
        or torch.Tag.nondeterministic_seeded in tags
        or op.overloadpacket in {*_SELF_CHECKING, *_PROBABILITIES}
        or _checks_result(op.__name__)
        or not (schema.returns or op is aten._assert_tensor_metadata.default)
        or any(map(is_integer, operands))
    )


def _checks_result(name: str) -> bool:
    return ("linalg" in name or "cholesky" in name) and not ("_ex." in name or "norm" in name)


def is_division(node: Node) -> bool:
    return packet(node) in _DIVISIONS and is_integer(node.meta.get("val"))


def data_dependent(graph: Graph) -> set[Node]:
    """The nodes whose values come from tensors' contents, and not from shapes and constants."""
    found: set[Node] = set()
    for node in graph.nodes:
        value = node.meta.get("val")
        is_source = node.op in ("placeholder", "get_attr") and isinstance(value, torch.Tensor)
        is_shape = packet(node) in (aten.sym_size, aten.sym_stride, aten.sym_numel)
        if is_source or (not is_shape and not found.isdisjoint(node.all_input_nodes)):
            found.add(node)
    return found


def has_unsafe_operand(graph: Graph) -> bool:
    from_data = data_dependent(graph)
    return any(unsafe_operands(node, from_data) for node in graph.nodes)


def must_not_run(node: Node) -> bool:
    """Whether the op can hang, crash or act on the world, whatever its arguments are set to."""
    op: Any = node.target
    name = getattr(op, "__name__", "")
    if node.meta.get("unbacked_bindings") or is_loop(node) or name == "with_effects":
        return True
    namespace = getattr(op, "namespace", None)
    if namespace == "aten":
        return packet(node) in _SELF_CHECKING or _checks_result(name) or not op._schema.returns
    if name.startswith("triton_kernel_wrapper") or (
        namespace not in (None, "higher_order", *_TORCH_NAMESPACES)
    ):
        # Nothing is known of the user's kernel. It may well index with its integers.
        return any(is_integer(operand.meta.get("val")) for operand in node.all_input_nodes)
    return False


def is_loop(node: Node) -> bool:
    return getattr(node.target, "__name__", "").startswith("while_loop")


def is_integer(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not (
        value.is_floating_point() or value.is_complex() or value.dtype == torch.bool
    )
