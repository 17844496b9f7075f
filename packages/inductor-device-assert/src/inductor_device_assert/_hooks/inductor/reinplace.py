"""After a failure, a message's tensors are computed again from the inputs, which must be intact.

Writes to inputs wait at the end of the graph, where a failure skips them, until Inductor moves
some back to where they were written. Only those that can be repeated are let go.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor.fx_passes import post_grad
from torch.fx import Graph, Node

from ..._capture.conditions import packet
from ..graphs import arguments, calls
from ..patches import Function, Patches
from .stamp import asserts

aten = torch.ops.aten

_OVERWRITES = {aten.index_put, aten.index_copy, aten.slice_scatter, aten.select_scatter}


def apply(patches: Patches) -> None:
    patches.wrap(post_grad, "reinplace_inplaceable_ops", _reinplace)


def _reinplace(original: Function, updater: Any, graph: Graph, **kwargs: Any) -> None:
    replaying = [node for node, site in asserts(graph).items() if site.replays]
    readers = []
    for write in calls(graph, aten.copy_.default) if replaying else ():
        target, value = write.args[:2]
        if target.op == "placeholder" and not _is_repeatable(target, value):
            with graph.inserting_after(max(replaying)):
                readers.append(graph.call_function(aten.clone.default, (target,)))
            readers[-1].meta["val"] = target.meta["val"].clone()
    original(updater, graph, **kwargs)
    for reader in readers:
        graph.erase_node(reader)


def _is_repeatable(target: Node, value: Node) -> bool:
    """As for a KV cache: part of the input is overwritten, and nothing reads it before."""
    return (
        packet(value) in _OVERWRITES
        and value.args[0] is target
        and not arguments(value).get("accumulate")
        and len(target.users) == 2
    )
