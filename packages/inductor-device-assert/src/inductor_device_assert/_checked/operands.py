"""Check ops on the indices and integer divisors that come from data.

To add another: pick its nodes in `add_operand_checks`, build an elementwise condition with `_add`,
and pass that to `_assert`. For the op itself not to crash first, `_ir.hazards` must list it.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Node, map_arg

from .._ir.conditions import packet
from .._ir.fx import arguments, bodies, call_before, name_of, op_name
from .._ir.hazards import data_dependent, is_division, is_integer
from .._ir.op import add_check
from .._ir.place import Place
from .._ir.site import Site
from .selection import Selection

aten = torch.ops.aten

_DONE = "operands_checked"
_PYTHON_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten.take, aten.put}
_WRAPS = {*_PYTHON_INDEXING, aten.index_fill}
_ALONG_DIM = {aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.index_select}
_ALONG_DIM |= {aten.index_add, aten.index_copy, aten.index_fill, aten.index_reduce}
_EMBEDDINGS = {aten.embedding, aten._embedding_bag, aten._embedding_bag_forward_only}
_LOSSES = {aten.nll_loss_forward, aten.nll_loss2d_forward, aten.multi_margin_loss}
_INDEXING = _PYTHON_INDEXING | _ALONG_DIM | _EMBEDDINGS | _LOSSES


def add_operand_checks(gm: GraphModule, selection: Selection) -> None:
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
    gm.recompile()


def _indices(node: Node) -> Iterator[tuple[Node, Node, int | None]]:
    """Each index, with the tensor and the dimension that it selects from. None is all of them."""
    op = packet(node)
    if op not in _INDEXING:
        return
    given = arguments(node)
    if op in (aten.take, aten.put):
        yield given["index"], given["self"], None
    elif op in _PYTHON_INDEXING:
        dim = 0
        for index in given["indices"]:
            is_mask = index is not None and index.meta["val"].dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, given["self"], dim
            dim += index.meta["val"].ndim if is_mask else 1
    elif op in _ALONG_DIM:
        yield given["index"], given["self"], given["dim"]
    elif op in _EMBEDDINGS:
        yield given["indices"], given["weight"], 0
    elif op in _LOSSES:
        yield given["target"], given["self"], min(given["self"].meta["val"].ndim - 1, 1)


def _size(node: Node, tensor: Node, dim: int | None) -> Any:
    """A number, or the node that computes it."""
    value = tensor.meta["val"]
    call: tuple[Any, ...]
    if dim is None:
        size, call = value.numel(), (aten.sym_numel.default, tensor)
    else:
        size, call = value.shape[dim] if value.ndim else 1, (aten.sym_size.int, tensor, dim)
    return size if isinstance(size, int) else _add(node, *call)


def _check_index(node: Node, index: Any, size: Any) -> None:
    add = partial(_add, node)
    name = op_name(node.meta, node.target)
    if name.startswith("nll_loss"):
        name = "the loss"
        while packet(index) is aten.unsqueeze:
            index = index.args[0]
    if index.meta["val"].dtype != torch.int64:
        index = add(torch.ops.prims.convert_element_type.default, index, torch.int64)
    low: Any = 0
    # Decompositions turn `index_select` and `one_hot` into indexing, which would wrap around.
    if getattr(node.meta.get("original_aten"), "overloadpacket", packet(node)) in _WRAPS:
        low = -size if isinstance(size, int) else add(operator.neg, size)
    above, below = add(aten.ge.Scalar, index, low), add(aten.lt.Scalar, index, size)
    ok = add(aten.logical_and.default, above, below)
    if (ignored := arguments(node).get("ignore_index")) is not None:
        ok = add(aten.logical_or.default, ok, add(aten.eq.Scalar, index, ignored))
    device = index.meta["val"].device
    limit = add(aten.scalar_tensor.default, size, dtype=torch.int64, device=device)
    message = f"index {{index}} is out of range for {name}, whose size is {{size}}"
    _assert(node, ok, message, index=index, size=limit)


def _check_divisor(node: Node) -> None:
    divisor: Any = node.args[1]
    if isinstance(divisor.meta["val"], torch.Tensor):
        message = f"integer division by zero in {op_name(node.meta, node.target)}"
        _assert(node, _add(node, aten.ne.Scalar, divisor, 0), message)


def _assert(node: Node, ok: Node, message: str, **values: Node) -> None:
    dtypes = {name: str(x.meta["val"].dtype).removeprefix("torch.") for name, x in values.items()}
    site = Site((message,), Place.of(node.meta), values=dtypes)
    add_check(node, ok, list(values.values()), site, like=ok)


def _add(before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    node = call_before(before, target, *args, **kwargs)
    inherited = ("stack_trace", "nn_module_stack", "custom", "partitioner_tag", "seq_nr", _DONE)
    node.meta = {key: before.meta[key] for key in inherited if key in before.meta}
    operand = next(
        n.meta["val"] for n in before.all_input_nodes if torch.is_tensor(n.meta.get("val"))
    )
    with operand.fake_mode, enable_python_dispatcher():
        node.meta["val"] = target(*map_arg(args, lambda arg: arg.meta["val"]), **kwargs)
    return node
