"""Check ops on the indices, integer divisors and probabilities that come from data.

To add another: pick its nodes in `add_operand_checks`, build an elementwise condition with `add`,
and pass that to `_assert`. For the op itself not to crash first, `_ir.hazards` must list it.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import maybe_get_fake_mode
from torch.fx import GraphModule, Node, map_arg

from .._ir.conditions import packet
from .._ir.fx import arguments, bodies, call_before, name_of, op_name
from .._ir.hazards import data_dependent, is_division, is_integer, unsafe_inputs
from .._ir.op import add_check
from .._ir.place import Place
from .._ir.site import Site
from . import flex, rules
from .selection import Selection

aten = torch.ops.aten

_DONE = "operands_checked"


def add_operand_checks(gm: GraphModule, selection: Selection) -> None:
    repeated = []
    for node in list(gm.graph.nodes) if "index" in selection.checks else ():
        if name_of(node) == "flex_attention" and not node.meta.get(_DONE) and unsafe_inputs(node):
            repeated += flex.repeat_indexing(node, partial(add, node))
    from_data = data_dependent(gm.graph)
    for node in list(gm.graph.nodes):
        if name_of(node).startswith(("cond", "while_loop")):
            for body in bodies(node):
                add_operand_checks(body, selection)
        # Backward indexes with what forward has checked. Nodes keep the mark when they are split.
        if node.meta.get(_DONE) or not selection.covers(node.meta):
            continue
        node.meta[_DONE] = True
        if "div" in selection.checks and is_division(node) and node.args[1] in from_data:
            _check_divisor(node)
        elif "index" in selection.checks and node.meta.get("partitioner_tag") != "is_backward":
            for index, tensor, dim in _indices(node):
                if index in from_data and is_integer(index.meta["val"]):
                    _check_index(node, index, _size(node, tensor, dim))
    for node in reversed(repeated):
        if not node.users:
            gm.graph.erase_node(node)
    gm.recompile()


def _indices(node: Node) -> Iterator[tuple[Node, Node, int | None]]:
    if (name := rules.family(node.target)) in rules.INDEXING:
        yield from rules.indices(name, arguments(node), lambda x: x.meta["val"])


def add_probability_checks(gm: GraphModule, selection: Selection) -> None:
    """For Dynamo's graph, since Inductor takes most of these ops apart."""
    for node in list(gm.graph.nodes) if "probability" in selection.checks else ():
        name = node.target if node.op == "call_method" else name_of(node).partition(".")[0]
        if (name := str(name).rstrip("_")) not in rules.PROBABILITIES:
            continue
        operands = [x for x in node.all_input_nodes if torch.is_tensor(x.meta.get("example_value"))]
        operands = operands[-1:] if name == "bernoulli" else operands[: 1 + ("entropy" in name)]
        is_filled = name == "bernoulli" and (str(node.target).endswith("_") or len(node.args) > 1)
        if (is_filled and len(node.all_input_nodes) < 2) or not selection.covers(node.meta):
            continue
        for x in operands:
            if (value := x.meta["example_value"]).is_floating_point():
                high = min(rules.PROBABILITIES[name], torch.finfo(value.dtype).max)
                x = add(node, torch.detach, x)
                ok = add(
                    node, operator.and_, add(node, torch.ge, x, 0), add(node, torch.le, x, high)
                )
                _assert(node, ok, rules.bad_probability(name), value=x)
                if name == "multinomial":
                    _assert(node, add(node, torch.any, x, -1), rules.NO_WEIGHT)
    gm.recompile()


def _size(node: Node, tensor: Node, dim: int | None) -> Any:
    """A number, or the node that computes it."""
    value = tensor.meta["val"]
    call: tuple[Any, ...]
    if dim is None:
        size, call = value.numel(), (aten.sym_numel.default, tensor)
    else:
        size, call = value.shape[dim] if value.ndim else 1, (aten.sym_size.int, tensor, dim)
    return size if isinstance(size, int) else add(node, *call)


def _check_index(node: Node, index: Any, size: Any) -> None:
    new = partial(add, node)
    name = op_name(node.meta, node.target)
    if name.startswith("nll_loss"):
        while packet(index) is aten.unsqueeze:
            index = index.args[0]
    if index.meta["val"].dtype != torch.int64:
        index = new(torch.ops.prims.convert_element_type.default, index, torch.int64)
    low: Any = 0
    # Decompositions turn `index_select` and `one_hot` into indexing, which would wrap around.
    if name.rstrip("_") in rules.WRAPS:
        low = -size if isinstance(size, int) else new(operator.neg, size)
    above, below = new(aten.ge.Scalar, index, low), new(aten.lt.Scalar, index, size)
    ok = new(aten.logical_and.default, above, below)
    if (ignored := rules.ignored(rules.family(node.target), arguments(node))) is not None:
        ok = new(aten.logical_or.default, ok, new(aten.eq.Scalar, index, ignored))
    device = index.meta["val"].device
    limit = new(aten.scalar_tensor.default, size, dtype=torch.int64, device=device)
    message = rules.BAD_INDEX.format(rules.in_users_words(name))
    _assert(node, ok, message, index=index, size=limit)


def _check_divisor(node: Node) -> None:
    divisor: Any = node.args[1]
    if isinstance(divisor.meta["val"], torch.Tensor):
        message = f"integer division by zero in {op_name(node.meta, node.target)}"
        _assert(node, add(node, aten.ne.Scalar, divisor, 0), message)


def _assert(node: Node, ok: Node, message: str, **values: Node) -> None:
    dtypes = {name: str(_example(x).dtype).removeprefix("torch.") for name, x in values.items()}
    site = Site((message,), Place.of(node.meta), values=dtypes, automatic="operand")
    add_check(node, ok, list(values.values()), site, like=ok)


def _example(node: Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value"))


def add(before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Add a call, with its example value."""
    node = call_before(before, target, *args, **kwargs)
    inherited = ("stack_trace", "nn_module_stack", "custom", "partitioner_tag", "seq_nr", _DONE)
    node.meta = {key: before.meta[key] for key in inherited if key in before.meta}
    nearby = (*node.all_input_nodes, *before.all_input_nodes)
    operand = next(n for n in nearby if torch.is_tensor(_example(n)))
    fake_mode: Any = maybe_get_fake_mode(_example(operand))
    with fake_mode, enable_python_dispatcher():
        example = target(*map_arg(args, _example), **kwargs)
    node.meta["val" if "val" in operand.meta else "example_value"] = example
    return node
