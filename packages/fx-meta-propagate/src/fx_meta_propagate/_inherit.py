"""The rules by which a node takes its metadata from other nodes."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from torch.fx import Node
from torch.fx.traceback import NodeSource, NodeSourceAction

from . import _keys
from ._graphs import called_graph, is_operation
from ._origin import annotation_of, as_place, module_path, source_line

Meta = Mapping[str, Any]

# torch reads these annotation keys to choose streams, memory pools and compilers. Spreading or
# dropping them in torch's own passes would change the program.
STEERING = frozenset(
    ("stream", "mempool", "mempool_device", "fallback_to_eager", "nested_region_config", "call_id")
)


def has_place(node: Node) -> bool:
    """Whether `node` is an operation with anything to hand on."""
    return is_operation(node) and any(map(node.meta.get, (*_keys.PLACE, *_keys.registered)))


def place_of(meta: Meta) -> dict[str, Any]:
    """A copy of the part of `meta` that says where a node came from."""
    keys = (*_keys.PLACE, _keys.INFERRED, _keys.MERGED, *_keys.registered)
    return {key: copy.copy(meta[key]) for key in keys if meta.get(key) is not None}


def move_to(node: Node, meta: Meta) -> None:
    """Give `node` the place in `meta`, dropping the one that torch guessed."""
    for key in ("stack_trace", "custom", _keys.INFERRED, _keys.MERGED):
        node.meta.pop(key, None)
    node.meta.update(place_of(meta))


def agreed(annotations: Iterable[Meta]) -> dict[str, Any]:
    """The items that all `annotations` share."""
    first, *rest = annotations
    return {
        key: value
        for key, value in first.items()
        if all(key in other and same(other[key], value) for other in rest)
    }


def without(annotation: Meta, keys: Collection[Any]) -> dict[str, Any]:
    return {key: value for key, value in annotation.items() if key not in keys}


def same(a: Any, b: Any) -> bool:
    try:
        return a is b or bool(a == b)
    except Exception:  # Tensors have no single truth value, and a user's __eq__ may raise.
        return False


def combine(sources: Sequence[Node]) -> dict[str, Any]:
    """The place of a node that stands for all of `sources`. The first gives line and module."""
    metas = sorted((node.meta for node in sources), key=lambda meta: not source_line(meta))
    combined = place_of(metas[0])
    if len(metas) == 1:
        return combined
    combined.pop("custom", None)
    if annotation := agreed(map(annotation_of, metas)):
        combined["custom"] = annotation
    for key in _keys.registered:
        values = [meta[key] for meta in metas if key in meta]
        combined.pop(key, None)
        if values and all(same(value, values[0]) for value in values):
            combined[key] = values[0]
    if others := other_places(metas[0], metas):
        combined[_keys.MERGED] = others
    return combined


def other_places(own: Meta, metas: Sequence[Meta]) -> list[dict[str, Any]]:
    """The distinct places in `metas`, earlier merges included, other than `own`."""
    places = {}
    for meta in metas:
        for each in filter(None, (as_place(meta), *meta.get(_keys.MERGED, ()))):
            places[each["stack_trace"], each["module"]] = each
    places.pop((own.get("stack_trace"), module_path(own)), None)
    return list(places.values())


def lineage(sources: Sequence[Node]) -> dict[str, Any]:
    """The ancestry of a node that replaces `sources`."""
    action = NodeSourceAction.REPLACE
    ancestry: dict[str, Any] = {
        "from_node": [NodeSource(n, "propagating", action) for n in sources]
    }
    handles = [node.meta["debug_handle"] for node in sources if "debug_handle" in node.meta]
    return ancestry | ({"debug_handle": handles[0]} if handles else {})


def fill(node: Node, meta: Meta, withheld: Collection[str] = ()) -> None:
    """Give `node` what it lacks of `meta`, except for the annotation keys in `withheld`."""
    if source_line(meta) and not source_line(node.meta):
        node.meta["stack_trace"] = meta["stack_trace"]
        node.meta[_keys.INFERRED] = True
    elif meta.get(_keys.INFERRED) and node.stack_trace == meta.get("stack_trace"):
        node.meta[_keys.INFERRED] = True  # a copy of an inferred trace is no surer
    for key, value in meta.items():
        if key == "custom":
            value = without(annotation_of(meta), withheld) or None
        if key != _keys.INFERRED and value is not None and node.meta.get(key) is None:
            node.meta[key] = copy.copy(value)


def fill_from_neighbours(bare: Sequence[Node], withheld: Collection[str] = ()) -> None:
    """Place nodes that replace nothing with their input, or failing that with their user."""
    for node in bare:
        _fill_from_first(node, node.all_input_nodes, withheld)
    for node in reversed(bare):
        _fill_from_first(node, node.users, withheld)
    for node in bare:  # unused nodes whose input has only now got a place
        _fill_from_first(node, node.all_input_nodes, withheld)


def _fill_from_first(node: Node, neighbours: Iterable[Node], withheld: Collection[str]) -> None:
    if source_line(node.meta):
        return
    bodies = ((body.nodes if (body := called_graph(n)) else [n]) for n in neighbours)
    if source := next(filter(has_place, chain.from_iterable(bodies)), None):
        place_like(node, source, withheld)


def place_like(node: Node, neighbour: Node, withheld: Collection[str] = ()) -> None:
    # A registered key is a fact about one node, which a mere neighbour doesn't share.
    place = {key: neighbour.meta[key] for key in _keys.PLACE if neighbour.meta.get(key)}
    fill(node, place, withheld)
