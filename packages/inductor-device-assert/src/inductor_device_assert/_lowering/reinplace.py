"""After a failure, the call is run again from its inputs, which must be as they were.

Writes to inputs wait at the end of the graph, where a failure skips them, until Inductor's
reinplacing pass moves some back to where they were written. That is harmless for a write that can
be repeated. Any other is kept at the end, at the price of a copy of its tensor.
"""

from __future__ import annotations

import operator
from dataclasses import replace

import torch
from torch._inductor.fx_utils import get_node_storage
from torch.fx import Graph, Node

from .._install.patches import Function
from .._ir.conditions import packet
from .._ir.encoding import encode
from .._ir.fx import arguments, calls, is_mutable, name_of
from .._ir.op import checks
from . import client

aten = torch.ops.aten

_OVERWRITES = {aten.index_put, aten.index_copy, aten.slice_scatter, aten.select_scatter}


def reinplace_ops(original: Function, updater: object, graph: Graph, **kwargs: object) -> None:
    sites = {node: site for node, site in checks(graph).items() if site.intact_inputs}
    writes = calls(graph, aten.copy_.default) if sites else []
    if all(site.intact_inputs != "untouched" for site in sites.values()):
        writes = [write for write in writes if not _is_repeatable(write)]
    inputs = [write.args[0] for write in writes if write.args[0].op == "placeholder"]

    # A later reader of an input's old value keeps Inductor from writing to it in place.
    needing = [node for node, site in sites.items() if site.intact_inputs != "wanted"]
    readers = [_read_after(max(needing), target) for target in inputs if needing]
    # An optimizer's step is whole only if no `foreach` op makes a part of it before all is checked.
    for write in calls(graph, aten.copy_.default) if client.current.get().checks_writes else ():
        target, value = write.all_input_nodes[0], write.all_input_nodes[-1]
        if value.target is operator.getitem and name_of(value.args[0]).startswith("_foreach_"):
            readers.append(_read_after(value, target))
    original(updater, graph, **kwargs)
    for reader in readers:
        graph.erase_node(reader)

    # If the one write before a check has been made in place, its failure needs no second run.
    storages = set(map(get_node_storage, inputs))
    is_changed = False
    for node in graph.nodes if storages else ():
        if is_changed and node in sites:
            node.update_arg(1, encode(replace(sites[node], number=None)))
        elif is_mutable(node.target):
            written = node.args[0] if isinstance(node.args[0], (list, tuple)) else node.args[:1]
            is_changed |= not storages.isdisjoint(map(get_node_storage, written))


def _read_after(node: Node, target: Node) -> Node:
    with node.graph.inserting_after(node):
        reader = node.graph.call_function(aten.clone.default, (target,))
    reader.meta["val"] = target.meta["val"].clone()
    return reader


def _is_repeatable(write: Node) -> bool:
    """As for a KV cache: parts of the input are overwritten, and nothing reads it in between."""
    target, value = write.all_input_nodes[0], write.all_input_nodes[-1]
    while packet(value) in _OVERWRITES and not arguments(value).get("accumulate"):
        if _follows_a_draw(value):
            return False
        value = value.all_input_nodes[0]
        if value is target or len(value.users) > 1:
            return value is target and len(target.users) == 2
    return False


def _follows_a_draw(write: Node) -> bool:
    """Whether the position that is written may be random, as in a replay buffer."""
    unvisited = [x for x in arguments(write).get("indices", [arguments(write).get("index")]) if x]
    seen = set()
    while unvisited:
        if isinstance(node := unvisited.pop(), Node) and node not in seen:
            seen.add(node)
            unvisited += node.all_input_nodes
    return any(torch.Tag.nondeterministic_seeded in getattr(n.target, "tags", ()) for n in seen)
