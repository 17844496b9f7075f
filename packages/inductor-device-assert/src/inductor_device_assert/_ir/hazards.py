"""Which ops could do harm if they ran after a failed check, on the data that failed it.

Any op that Inductor hands to ATen on the CPU is safe already, since the host raises before it.
To add another:

- If some constant is a safe value for the operand at fault, put it in `_SAFE_VALUES`. A kernel will
  swap it in. An index, a probability or an integer divisor is found by `_safe_value`'s own rules.
- If there is no safe value, list the op in `_SELF_CHECKING`, and the host will stop before it.

Both lists also keep the op out of code that eager may skip, through `is_hazard`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from .conditions import packet
from .fx import arguments, is_mutable, name_of, named

aten = torch.ops.aten

_TORCH_NAMESPACES = {"aten", "prims", "inductor", "quantized", "onednn", "mkldnn", "mkl"}
_TORCH_NAMESPACES |= {"_c10d_functional", "_dtensor", "streams", "profiler", "rngprims"}

# ATen names its index arguments consistently, and 0 is a valid value for them all.
_INDEX_ARGUMENTS = {"index", "indices", "offsets", "offset2bag", "sorter", "target", "targets"}

# Integer division by zero kills a CPU process.
_DIVISIONS = {aten.div, aten.floor_divide, aten.fmod, aten.remainder, torch.ops.prims.div}
_DIVISIONS |= {torch.ops.prims.fmod, torch.ops.prims.remainder}

# ATen's kernels assert that these arguments are probabilities or rates.
PROBABILITIES = {
    aten.bernoulli: "p",
    aten.bernoulli_: "p",
    aten.binary_cross_entropy: "self",
    aten.multinomial: "self",
    aten.poisson: "self",
}

# By op: the argument at fault, and its safe value.
_SAFE_VALUES = {op: (name, 0.5) for op, name in PROBABILITIES.items()} | {
    aten.fractional_max_pool2d: ("random_samples", 0.5),
    aten.fractional_max_pool3d: ("random_samples", 0.5),
}

# These check their inputs against each other, so no fixed value is safe.
_SELF_CHECKING = {aten.masked_scatter, aten.repeat_interleave, aten.segment_reduce}


def unsafe_operands(node: Node, from_data: set[Node]) -> dict[Node, float]:
    """The operands whose contents can crash the op, each with a value that can't."""
    op: Any = node.target
    if name_of(node).startswith("flex_attention"):
        return {operand: 0 for operand in unsafe_inputs(node) if operand in from_data}
    if getattr(op, "namespace", None) not in _TORCH_NAMESPACES:
        return {}
    given = arguments(node)
    written = tree_leaves([given.get(a.name) for a in op._schema.arguments if a.is_write])
    return {
        operand: value
        for position, name in enumerate(argument.name for argument in op._schema.arguments)
        for operand in tree_leaves(given.get(name))
        if isinstance(operand, Node) and operand in from_data and operand not in written
        if (value := _safe_value(node, position, name, operand.meta.get("val"))) is not None
    }


def unsafe_inputs(attention: Node) -> list[Node]:
    """The integer tensors that `flex_attention`'s mods have captured, and may index with."""
    captured = tree_leaves(attention.args[-2:])
    return [x for x in captured if isinstance(x, Node) and is_integer(x.meta.get("val"))]


def _safe_value(node: Node, position: int, name: str, tensor: Any) -> float | None:
    if name in _INDEX_ARGUMENTS and is_integer(tensor):
        return None if tensor.dtype == torch.uint8 else 0  # That is a mask.
    if position == 1 and is_division(node) and is_integer(tensor):
        return 1
    argument, value = _SAFE_VALUES.get(packet(node), ("", None))
    return value if name == argument and torch.is_tensor(tensor) else None


def is_hazard(op: Any, args: Any, kwargs: dict[str, object]) -> bool:
    """Whether some data makes the op crash or raise, or it draws a random number."""
    given = named(op, args, kwargs)
    operands = tree_leaves([given.get(name) for name in _INDEX_ARGUMENTS])
    is_quotient = op.overloadpacket in _DIVISIONS and op is not aten.div.Tensor
    if is_quotient and not (isinstance(args[1], (int, float)) and args[1]):
        operands.append(args[1] if torch.is_tensor(args[1]) else args[0])
    if op.overloadpacket is aten.pow and is_integer(args[0]):  # A negative power is an error.
        operands.append(args[1])
    return (
        torch.Tag.nondeterministic_seeded in op.tags
        or op.overloadpacket in {*_SELF_CHECKING, *_SAFE_VALUES}
        or _checks_result(op.__name__)
        or not (op._schema.returns or op is aten._assert_tensor_metadata.default)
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


def unsafe_devices(graph: Graph) -> list[torch.device]:
    """The devices of the unsafe operands. A GPU survives a zero divisor."""
    from_data = data_dependent(graph)
    devices = (
        operand.meta["val"].device
        for node in graph.nodes
        for operand in unsafe_operands(node, from_data)
        if operand.meta["val"].is_cpu or not is_division(node)
    )
    return list(dict.fromkeys(devices))


def writing_devices(graph: Graph) -> list[torch.device]:
    """The devices on which ops write in place, perhaps to an input."""
    written = tree_leaves([node.args[:1] for node in graph.nodes if is_mutable(node.target)])
    values = (node.meta.get("val") for node in written if isinstance(node, Node))
    return list(dict.fromkeys(value.device for value in values if torch.is_tensor(value)))


def is_opaque_hazard(node: Node) -> bool:
    """`must_not_run`, less ATen's ops with no result, which are asserts or writes."""
    op: Any = node.target
    return must_not_run(node) and (
        getattr(op, "namespace", None) != "aten" or bool(op._schema.returns)
    )


def must_not_run(node: Node) -> bool:
    """Whether the op can hang, crash or act on the world, whatever its arguments are set to."""
    op: Any = node.target
    name = name_of(node)
    if node.meta.get("unbacked_bindings") or is_loop(node):
        return True
    namespace = getattr(op, "namespace", None)
    if namespace == "aten":
        is_on_host = packet(node) is aten.set_ or not op._schema.returns
        return is_on_host or packet(node) in _SELF_CHECKING or _checks_result(name)
    if acts_on_the_world(node):
        return True
    if _is_custom(op) or name.startswith("triton_kernel_wrapper"):
        # Nothing is known of the user's kernel. It may well index with its integers.
        return any(is_integer(operand.meta.get("val")) for operand in node.all_input_nodes)
    return False


def acts_on_the_world(node: Node) -> bool:
    """Whether the op may be there for its effect. Some declare a write only in order to be kept."""
    op: Any = node.target
    is_for_effect = _is_custom(op) and (not op._schema.returns or node.is_impure())
    return name_of(node) in ("print", "with_effects") or is_for_effect


def _is_custom(op: object) -> bool:
    return getattr(op, "namespace", None) not in (None, "higher_order", *_TORCH_NAMESPACES)


def is_loop(node: Node) -> bool:
    return name_of(node).startswith("while_loop")


def is_integer(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not (
        value.is_floating_point() or value.is_complex() or value.dtype == torch.bool
    )
