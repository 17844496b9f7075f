"""The assert ops: all of them survive dead-code elimination, and they work under vmap."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import _side_effectful_functions

from .patches import Function, Patches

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


HAS_USERS = "asserts_are_kept_by_users"
"""In `node.meta`: don't keep this higher-order op in a copy of the graph that doesn't use it."""


def apply(patches: Patches) -> None:
    missing = (PLAIN | FUNCTIONAL) - _side_effectful_functions
    _side_effectful_functions.update(missing)
    patches.on_undo(partial(_side_effectful_functions.difference_update, missing))

    patches.wrap(Node, "is_impure", _is_impure)

    library = torch.library.Library("aten", "IMPL")
    patches.on_undo(library._destroy)
    for op in (aten._assert_async.default, aten._assert_async.msg):
        if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "FuncTorchBatched"):
            torch.library.register_vmap(op, partial(_assert_on_batch, op), lib=library)


def graphs(gm: GraphModule) -> Iterator[GraphModule]:
    """The module and the bodies of its higher-order ops."""
    return (module for module in gm.modules() if isinstance(module, GraphModule))


def bodies(node: Node) -> Iterator[GraphModule]:
    """The graphs that a higher-order op runs, with those nested in them."""
    owner = node.graph.owning_module
    if isinstance(node.target, torch._ops.HigherOrderOperator) and owner is not None:
        for operand in node.all_input_nodes:
            body = attrgetter(str(operand.target))(owner) if operand.op == "get_attr" else None
            if isinstance(body, GraphModule):
                yield from graphs(body)


def assert_nodes(gm: GraphModule) -> list[Node]:
    """The asserts of one graph, in order and without its subgraphs'."""
    find = partial(gm.graph.find_nodes, op="call_function")
    return sorted(node for target in PLAIN | FUNCTIONAL for node in find(target=target))


def _is_impure(original: Function, node: Node, *args: Any, **kwargs: Any) -> bool:
    """A `cond` or a loop whose result is unused still has to run its asserts."""
    return original(node, *args, **kwargs) or (
        not node.users and HAS_USERS not in node.meta and any(map(assert_nodes, bodies(node)))
    )


def _assert_on_batch(
    op: Any, info: Any, in_dims: Any, condition: torch.Tensor, *message: str
) -> tuple[None, None]:
    one_each = condition.numel() == info.batch_size  # Otherwise the op calls it ambiguous.
    op(condition.all() if one_each else condition, *message)
    return None, None
