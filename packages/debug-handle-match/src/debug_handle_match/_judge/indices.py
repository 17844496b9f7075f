"""Indices are compared by what they pick, since either of two tied elements is a right answer."""

import torch
from torch.fx import Node

from .._graph import ops

_ONLY_RESULT = {"argmax", "argmin", "argsort"}
_SECOND_RESULT = {
    "cummax", "cummin", "kthvalue", "max", "median", "min", "mode", "nanmedian", "sort", "topk",
}  # fmt: skip
#: Pooling indices count through this many trailing dimensions.
_POOLS = {f"max_pool{n}d_with_indices": n for n in (1, 2, 3)}
_POOLS |= {f"adaptive_max_pool{n}d": n for n in (1, 2, 3)}


def source(node: Node) -> Node | None:
    """The tensor that `node` holds indices into, if ties leave them open."""
    op = ops.producer(node)
    name = ops.name(op)
    second = op is not node and node.args[1] == 1 and (name in _SECOND_RESULT or name in _POOLS)
    if not (second or name in _ONLY_RESULT):
        return None
    indexed = op.all_input_nodes[0]
    # A fused kernel may see digits of a half value that break what looks like a tie.
    promised = ops.arguments(op).get("stable") and indexed.meta["val"].element_size() > 2
    return None if promised else indexed


def pick(node: Node, indexed: torch.Tensor, indices: torch.Tensor) -> torch.Tensor | None:
    """The elements that `indices` name, or None if they are out of range or wrongly repeated."""
    op = ops.producer(node)
    name, dim = ops.name(op), ops.arguments(op).get("dim")
    shape, indices = indices.shape, indices.to(indexed.device, torch.int64)
    if name in _POOLS:
        indexed, indices, dim = indexed.flatten(-_POOLS[name]), indices.flatten(-_POOLS[name]), -1
    elif dim is None or indexed.dim() == 0:
        indexed, indices, dim = indexed.flatten(), indices.flatten(), 0
    elif indices.dim() < indexed.dim():
        indices = indices.unsqueeze(dim)
    if ((indices < 0) | (indices >= indexed.size(dim))).any():
        return None
    if name in ("argsort", "sort", "topk") and (indices.sort(dim).values.diff(dim=dim) == 0).any():
        return None
    return indexed.gather(dim, indices).reshape(shape)
