"""Keep ATen's asserts through dead-code elimination, and let them run under `vmap`."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import _side_effectful_functions

from .._install.patches import Function, Patches
from .fx import bodies
from .op import FUNCTIONAL, PLAIN, STATEMENT, assert_nodes

aten = torch.ops.aten

HAS_USERS = "asserts_are_kept_by_users"
"""In `node.meta`: don't keep this higher-order op in a copy of the graph that doesn't use it."""


def mark_side_effects(patches: Patches) -> None:
    missing = (PLAIN | FUNCTIONAL) - _side_effectful_functions
    _side_effectful_functions.update(missing)
    patches.on_undo(partial(_side_effectful_functions.difference_update, missing))


def copy_statement_mark(patches: Patches) -> None:
    torch.fx.proxy._COPY_META_FIELDS.append(STATEMENT)
    patches.on_undo(lambda: torch.fx.proxy._COPY_META_FIELDS.remove(STATEMENT))


def add_vmap_rules(patches: Patches) -> None:
    library = torch.library.Library("aten", "IMPL")
    patches.on_undo(library._destroy)
    for op in (aten._assert_async.default, aten._assert_async.msg):
        if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "FuncTorchBatched"):
            torch.library.register_vmap(op, partial(_assert_on_batch, op), lib=library)


def is_impure(original: Function, node: Node, *args: object, **kwargs: object) -> bool:
    return original(node, *args, **kwargs) or (
        not node.users and HAS_USERS not in node.meta and any(map(assert_nodes, bodies(node)))
    )


def _assert_on_batch(
    op: OpOverload, info: Any, in_dims: object, condition: torch.Tensor, *message: str
) -> tuple[None, None]:
    one_each = condition.numel() == info.batch_size  # Otherwise the op calls it ambiguous.
    op(condition.all() if one_each else condition, *message)
    return None, None
