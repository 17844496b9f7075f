"""What a node of an exported graph does, read from its operator's schema."""

import operator
import re
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._hooks.programs import leaves, schema

UNINITIALIZED = {
    "empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided",
}  # fmt: skip
# These return their input, or a view of it, although their schemas don't say so.
_UNDECLARED_VIEWS = {
    "_unsafe_view", "alpha_dropout", "atleast_1d", "atleast_2d", "atleast_3d", "dropout",
    "feature_dropout", "type_as", "unsafe_chunk", "unsafe_split",
}  # fmt: skip
_QUANTIZED = re.compile(r"fake_quant|int[48]pack|[48]bit")


def name(node: Node) -> str:
    """The operator's name, the same for all its overloads and for its in-place form."""
    known = schema(node)
    full = known.name if known else getattr(node.target, "__name__", node.op)
    return full.rpartition("::")[2].rstrip("_")


def arguments(node: Node) -> dict[str, Any]:
    """The arguments by name, defaults included."""
    known = schema(node)
    formal = known.arguments if known else []
    given = dict(zip((a.name for a in formal), node.args, strict=False)) | dict(node.kwargs)
    return {a.name: given.get(a.name, a.default_value) for a in formal}


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def producer(node: Node) -> Node:
    """The op whose result `node` is: itself, unless it only picks one of several results."""
    source = node.args[0] if node.target is operator.getitem else node
    assert isinstance(source, Node)
    return source


def attribute(module: GraphModule, node: Node) -> Any:
    """What a `get_attr` node gets."""
    return operator.attrgetter(str(node.target))(module)


def bodies(node: Node) -> list[GraphModule]:
    """The subgraphs that a control-flow op calls."""
    paths = [str(n.target) for n in node.all_input_nodes if n.op == "get_attr"]
    held = (operator.attrgetter(path)(node.graph.owning_module) for path in paths)
    return [module for module in held if isinstance(module, GraphModule)]


def written(node: Node) -> list[Node]:
    """The inputs that `node` changes in place."""
    known = schema(node)
    if known is None:
        changes = any(written(inner) for body in bodies(node) for inner in body.graph.nodes)
        return [n for n in node.all_input_nodes if is_tensor(n)] if changes else []
    names = [a.name for a in known.arguments if a.alias_info and a.alias_info.is_write]
    if name(node) in ("batch_norm", "instance_norm"):
        given = arguments(node)
        if given.get("training") or given.get("use_input_stats"):
            names = ["running_mean", "running_var"]  # The schema does not admit to these.
    return [n for key in names for n in leaves(arguments(node)[key]) if isinstance(n, Node)]


def aliased(node: Node) -> Node | None:
    """The input whose memory the result may share."""
    source = producer(node)
    if source is not node:
        return source if aliased(source) else None
    known = schema(node)
    if known is None:
        return None
    if not any(result.alias_info for result in known.returns):
        undeclared = name(node) in _UNDECLARED_VIEWS and not is_random(node)
        return node.all_input_nodes[0] if undeclared else None
    return next(iter(written(node) or node.all_input_nodes), None)


def is_random(node: Node) -> bool:
    node = producer(node)
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return any(is_random(inner) for body in bodies(node) for inner in body.graph.nodes)
    given = arguments(node)
    if any(given.get(switch) is False for switch in ("train", "training")):
        return False
    rates = ("dropout_p", "dropout", "p") if "dropout" in name(node) else ("dropout_p", "dropout")
    return not any(given.get(rate) == 0 for rate in rates)


def is_uninitialized(node: Node) -> bool:
    return name(node) in UNINITIALIZED


def quantizes(node: Node) -> bool:
    return name(node).startswith(("quantize_", "choose_qparams"))


def dequantizes(node: Node) -> bool:
    return name(node).startswith(("dequantize_", "fake_quantize_"))


def is_quantized(node: Node) -> bool:
    """Whether it quantizes, dequantizes, simulates both, or computes on packed weights."""
    return quantizes(node) or dequantizes(node) or bool(_QUANTIZED.search(name(node)))


def alike(a: Any, b: Any) -> bool:
    """Whether two tensors, real or traced, can be the same value. Any two tuples can."""
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return isinstance(a, tuple | list) and isinstance(b, tuple | list)
    sizes = zip(a.shape, b.shape, strict=False)
    fixed = all(x == y for x, y in sizes if isinstance(x, int) and isinstance(y, int))
    return fixed and a.dim() == b.dim() and a.is_floating_point() == b.is_floating_point()
