"""The assert ops: all of them survive dead-code elimination, and they work under vmap."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import _side_effectful_functions, has_side_effect

from .._report.eager import check_now, validate
from .._report.message import fill
from .graphs import bodies, calls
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

_library = torch.library.Library("device_assert", "FRAGMENT")
_library.define("check(Tensor cond, Tensor[] values, str message, str[] names, str[] texts) -> ()")
_library.define("shown(Tensor cond, Tensor[] values) -> Tensor")
_library.impl("check", check_now, "CompositeExplicitAutograd")
_library.impl("shown", lambda cond, values: cond.clone(), "CompositeExplicitAutograd")
CHECK: Any = has_side_effect(torch.ops.device_assert.check.default)
"""The public `check`. For Inductor it becomes an assert on `SHOWN(cond, values).all()`."""
SHOWN: Any = torch.ops.device_assert.shown.default


def _on_batch(op: Any, info: Any, in_dims: Any, cond: Any, values: Any, *rest: Any) -> Any:
    """The batch becomes the first dimension, and so the first part of an index."""
    cond, *values = (
        x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
        for x, dim in zip([cond, *values], [in_dims[0], *in_dims[1]], strict=True)
    )
    return op(cond, values, *rest), 0 if op is SHOWN else None


_library.impl("check", lambda cond, *rest: validate(*rest), "Meta")
for _op in (CHECK, SHOWN):
    torch.library.register_vmap(_op, partial(_on_batch, _op), lib=_library)


def is_exporting() -> bool:
    """Dynamo calls this rather than trace it. Some versions take torch's own to be always true."""
    return torch.compiler.is_exporting()


for _function in (fill, is_exporting):  # `assume_constant_result` would import Dynamo.
    vars(_function)["_dynamo_marked_constant"] = True

witness: ContextVar[Callable[..., None]] = ContextVar("witness", default=lambda *_: None)


@has_side_effect
def evidence(arm: int, condition: Any, *values: Any) -> None:
    """Stands before an assert in Dynamo's graph, with the values that its message shows."""
    witness.get()(arm, condition, *values)


ASSUMES = "holds_where_skipped"
"""In `node.meta`: this check passes wherever eager would not have reached it."""

STATEMENT = "assert_statement"
"""In `node.meta`: the assert is a statement of the program. The value is fields of its `Site`."""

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


def assert_nodes(gm: GraphModule) -> list[Node]:
    """The asserts of one graph, in order and without its subgraphs'."""
    return calls(gm.graph, *PLAIN, *FUNCTIONAL, CHECK)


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
