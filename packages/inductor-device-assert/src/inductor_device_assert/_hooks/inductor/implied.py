"""The asserts that `inductor_checked` adds, on indices and integer divisors that come from data."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Node, map_arg

from ..._conditions import packet
from ..._selection import selected
from ..._site import Site, op_name
from ..hazards import arguments, data_dependent, is_division, is_integer
from ..ops import SHOWN, bodies

aten = torch.ops.aten

_DONE = "operands_checked"
_PYTHON_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten.take, aten.put}
_WRAPS = {*_PYTHON_INDEXING, aten.index_fill}
_ALONG_DIM = {aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce, aten.index_select}
_ALONG_DIM |= {aten.index_add, aten.index_copy, aten.index_fill, aten.index_reduce}
_EMBEDDINGS = {aten.embedding, aten._embedding_bag, aten._embedding_bag_forward_only}
_LOSSES = {aten.nll_loss_forward, aten.nll_loss2d_forward, aten.multi_margin_loss}


def add_operand_checks(gm: GraphModule) -> None:
    selection = selected.get()
    if selection is None:
        return
    from_data = data_dependent(gm.graph)
    for node in list(gm.graph.nodes):
        if getattr(node.target, "__name__", "").startswith(("cond", "while_loop")):
            for body in bodies(node):
                add_operand_checks(body)
        # Backward indexes with what forward has checked. Nodes keep the mark when they are split.
        if node.meta.get(_DONE) or not selection.covers(node.meta):
            continue
        node.meta[_DONE] = True
        if "div" in selection.checks and is_division(node) and node.args[1] in from_data:
            _check_divisor(node)
        elif "index" in selection.checks and not _is_derivative(node):
            for index, tensor, dim in _indices(node):
                if index in from_data and is_integer(index.meta["val"]):
                    _check_index(node, index, tensor, dim)
    gm.recompile()


def _is_derivative(node: Node) -> bool:
    is_users = node.meta.get("partitioner_tag") == "must_be_in_backward"
    return node.meta.get("partitioner_tag") == "is_backward" and not is_users


def _indices(node: Node) -> Iterator[tuple[Node, Node, int | None]]:
    """Each index, with the tensor and the dimension that it selects from. None is all of them."""
    op = packet(node)
    given = (
        arguments(node) if op in (*_PYTHON_INDEXING, *_ALONG_DIM, *_EMBEDDINGS, *_LOSSES) else {}
    )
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


def _check_index(node: Node, index: Node, tensor: Node, dim: int | None) -> None:
    value = tensor.meta["val"]
    size: Any = value.numel() if dim is None else value.shape[dim] if value.ndim else 1
    if not isinstance(size, int):
        size = _add(
            node,
            *(
                (aten.sym_numel.default, tensor)
                if dim is None
                else (aten.sym_size.int, tensor, dim)
            ),
        )
    # Decompositions turn `index_select` and `one_hot` into indexing, which would wrap around.
    written = getattr(node.meta.get("original_aten"), "overloadpacket", packet(node))
    name = op_name(node.meta, node.target)
    if name.startswith("nll_loss"):
        name = "the loss"
        while packet(index) is aten.unsqueeze:
            index = index.args[0]  # type: ignore[assignment]
    low: Any = 0
    if written in _WRAPS:
        low = -size if isinstance(size, int) else _add(node, operator.neg, size)
    wide = (
        index
        if index.meta["val"].dtype == torch.int64
        else _add(node, torch.ops.prims.convert_element_type.default, index, torch.int64)
    )
    ok = _add(
        node,
        aten.logical_and.default,
        _add(node, aten.ge.Scalar, wide, low),
        _add(node, aten.lt.Scalar, wide, size),
    )
    if packet(node) in _LOSSES and "ignore_index" in (given := arguments(node)):
        ok = _add(
            node,
            aten.logical_or.default,
            ok,
            _add(node, aten.eq.Scalar, wide, given["ignore_index"]),
        )
    device = index.meta["val"].device
    limit = _add(node, aten.scalar_tensor.default, size, dtype=torch.int64, device=device)
    message = f"index {{index}} is out of range for {name}, whose size is {{size}}"
    _assert(node, ok, message, index=wide, size=limit)


def _check_divisor(node: Node) -> None:
    divisor: Any = node.args[1]
    if isinstance(divisor.meta["val"], torch.Tensor):
        message = f"integer division by zero in {op_name(node.meta, node.target)}"
        _assert(node, _add(node, aten.ne.Scalar, divisor, 0), message)


def _assert(node: Node, ok: Node, message: str, **values: Node) -> None:
    site = Site.from_meta(node.meta, (message,), values=dict.fromkeys(values, "int64"))
    everywhere = _add(node, aten._is_all_true.default, _add(node, SHOWN, ok, list(values.values())))
    with node.graph.inserting_before(node):
        check = node.graph.call_function(aten._assert_async.msg, (everywhere, site.encode()))
    check.meta = {**everywhere.meta, "val": None}


def _add(before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    inherited = ("stack_trace", "nn_module_stack", "custom", "partitioner_tag", "seq_nr", _DONE)
    node.meta = {key: before.meta[key] for key in inherited if key in before.meta}
    operand = next(
        n.meta["val"] for n in before.all_input_nodes if torch.is_tensor(n.meta.get("val"))
    )
    with operand.fake_mode, enable_python_dispatcher():
        node.meta["val"] = target(*map_arg(args, lambda arg: arg.meta["val"]), **kwargs)
    return node
