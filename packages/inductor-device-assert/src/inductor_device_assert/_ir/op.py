"""The check op: check this condition, show these values, at this site.

In a graph that is on its way to Inductor, a check is

    aten._assert_async.msg(all(device_assert.shown(condition, values)), encode(site))

where `shown` is left out if there are no values. It is built on ATen's own assert because torch's
passes and tensor subclasses already know that op. The site is an argument, and not metadata, so
that the compile caches hash it. `add_check` writes this form, and `checks` finds it.

Before that, a check may be any of `PLAIN` or `FUNCTIONAL`, or the public `CHECK`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import has_side_effect

from .encoding import decode, encode, is_encoded
from .fx import call_before, calls
from .site import Site

aten = torch.ops.aten

PLAIN: set[Any] = {
    torch._assert_async,
    aten._assert_async,
    aten._assert_async.default,
    aten._assert_async.msg,
}
FUNCTIONAL: set[Any] = {
    torch._functional_assert_async,
    aten._functional_assert_async,
    aten._functional_assert_async.msg,
}

STATEMENT = "assert_statement"
"""In `node.meta`: the assert is a statement of the program. The value is fields of its `Site`."""

ASYNC = "OpOverloadPacket._assert_async"
"""In an exported node's `torch_fn`, which is saved with it: the user wrote `torch._assert_async`.

Export gives a node this name if it was called as `aten._assert_async`.
"""

library = torch.library.Library("device_assert", "FRAGMENT")
library.define("check(Tensor cond, Tensor[] values, str message, str[] names, str[] texts) -> ()")
library.define("shown(Tensor cond, Tensor[] values) -> Tensor")
library.impl("shown", lambda cond, values: cond.clone(), "CompositeExplicitAutograd")
CHECK: OpOverload = torch.ops.device_assert.check.default
SHOWN: OpOverload = torch.ops.device_assert.shown.default
has_side_effect(CHECK)


def add_check(
    before: Node, condition: Node, values: Sequence[Node], site: Site, like: Node
) -> Node:
    """Check each element of the condition. The new nodes get the metadata of the node `like`."""
    is_aten = "val" in condition.meta
    key = "val" if is_aten else "example_value"
    meta = like.meta
    shown = call_before(before, SHOWN, condition, list(values))
    everywhere = call_before(before, aten._is_all_true.default if is_aten else torch.all, shown)
    check = call_before(before, aten._assert_async.msg, everywhere, encode(site))
    shown.meta = {**meta, key: condition.meta[key]}
    everywhere.meta = {**meta, key: condition.meta[key].new_empty(()) if is_aten else None}
    check.meta = {**meta, key: None}
    return check


def checks(graph: Graph) -> dict[Node, Site]:
    """The checks of one graph that have a site, in order and without its subgraphs'."""
    nodes = calls(graph, aten._assert_async.msg)
    return {node: decode(node.args[1]) for node in nodes if is_encoded(node.args[1])}


def assert_nodes(gm: GraphModule) -> list[Node]:
    """The checks of one graph in any form."""
    return calls(gm.graph, *PLAIN, *FUNCTIONAL, CHECK)


def _on_batch(
    op: OpOverload, info: Any, in_dims: Any, cond: Any, values: Any, *rest: object
) -> tuple[object, int | None]:
    """Under `vmap`, the batch becomes the first dimension, and so the first part of an index."""
    cond, *values = (
        x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip([cond, *values], [in_dims[0], *in_dims[1]], strict=True)
    )
    return op(cond, values, *rest), 0 if op is SHOWN else None


for _op in (CHECK, SHOWN):
    torch.library.register_vmap(_op, partial(_on_batch, _op), lib=library)
