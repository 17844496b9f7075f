"""The operands that ATen requires to be in a range. Compiled code and eager code share this."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .._ir.fx import named
from .._ir.hazards import is_integer

aten = torch.ops.aten

_PYTHON_INDEXING = {"index", "index_put", "take", "put"}
WRAPS = {*_PYTHON_INDEXING, "index_fill"}
"""These take a negative index to count from the end."""
_ALONG_DIM = {"gather", "scatter", "scatter_add", "scatter_reduce", "index_select"}
_ALONG_DIM |= {"index_add", "index_copy", "index_fill", "index_reduce"}
_EMBEDDINGS = {"embedding", "embedding_renorm", "_embedding_bag", "_embedding_bag_forward_only"}
_LOSSES = {"nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"}
_LOSSES |= {"multilabel_margin_loss_forward"}
INDEXING = _PYTHON_INDEXING | _ALONG_DIM | _EMBEDDINGS | _LOSSES

PROBABILITIES = {
    "bernoulli": 1.0,
    "binary_cross_entropy": 1.0,
    "multinomial": torch.finfo().max,
    "poisson": math.inf,
}
"""By op, the most that eager allows of a probability, weight or rate. The least is 0."""

BAD_INDEX = "index {{index}} is out of range for {}, whose size is {{size}}"
NO_WEIGHT = "multinomial was given a row of weights that are all 0"


def bad_probability(op: str) -> str:
    expected = "between 0 and 1" if PROBABILITIES[op] == 1 else "a finite number of 0 or more"
    return f"{op} was given {{value:g}}, which is not {expected}"


def family(op: object) -> str:
    """The name that an ATen op shares with its overloads and its in-place form."""
    is_aten = getattr(op, "namespace", None) == "aten"
    return op.overloadpacket.__name__.rstrip("_") if is_aten else ""  # type: ignore[attr-defined]


def in_users_words(name: str) -> str:
    return "the loss" if "nll_loss" in name else name.strip("_").partition("_forward")[0]


def indices(
    name: str, given: dict[str, Any], value: Callable[[Any], torch.Tensor]
) -> Iterator[tuple[Any, Any, int | None]]:
    """Each index, with the tensor and the dimension that it selects from. None is all of them.

    `given` are the op's arguments, and `value` gives the tensor that one of them stands for.
    """
    if name in ("take", "put"):
        yield given["index"], given["self"], None
    elif name in _PYTHON_INDEXING:
        dim = 0
        for index in given["indices"]:
            is_mask = index is not None and value(index).dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, given["self"], dim
            dim += value(index).ndim if is_mask else 1
    elif name in _ALONG_DIM:
        yield given["index"], given["self"], given["dim"]
    elif name in _EMBEDDINGS:
        yield given["indices"], given.get("weight", given.get("self")), 0
    elif name in _LOSSES:
        yield given["target"], given["self"], min(value(given["self"]).ndim - 1, 1)


def ignored(name: str, given: dict[str, Any]) -> int | None:
    """The index that stands for none."""
    return -1 if name.startswith("multilabel") else given.get("ignore_index")


class Range(NamedTuple):
    """Each element of a real tensor must be from `low` to `high`, or else be `ignored`."""

    tensor: torch.Tensor
    low: float
    high: float
    safe: float
    """A value that does no harm in place of a bad one."""
    ignored: float | None = None

    def outside(self) -> torch.Tensor:
        x = self.tensor if self.tensor.is_floating_point() else self.tensor.long()
        inside = (x >= self.low) & (x <= self.high)
        return ~(inside if self.ignored is None else inside | (x == self.ignored))


def ranges(op: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[Range]:
    """For a call on real tensors. What is wrong with the call in other ways is left to ATen."""
    name, given = family(op), named(op, args, kwargs)
    if name in PROBABILITIES:
        operands = [given["p"]] if "p" in given else [given["self"], given.get("target")]
        for x in operands if op is not aten.bernoulli_.float else ():
            if torch.is_tensor(x) and x.is_floating_point():
                yield Range(x, 0.0, min(PROBABILITIES[name], torch.finfo(x.dtype).max), 0.5)
    for index, tensor, dim in indices(name, given, lambda x: x):
        if is_integer(index) and (dim is None or -max(tensor.ndim, 1) <= dim < max(tensor.ndim, 1)):
            size = tensor.numel() if dim is None else tensor.shape[dim] if tensor.ndim else 1
            if size:
                low = -size if name in WRAPS else 0
                yield Range(index, low, size - 1, 0, ignored(name, given))
