"""Give hoisted nodes the module that asked for them, without confusing `unflatten`.

torch puts an assert right after the node that defines its symbol, often in the middle of another
module's nodes. `unflatten` needs each module call to be one unbroken run, even where this package
is not installed. So such a node gets two stacks in one: where it sits, a marker, then who asked.
The last entry is still the right module, and `unflatten` stops reading at the marker.
"""

from collections.abc import Collection
from itertools import groupby, takewhile
from typing import Any

from torch.fx import Graph, Node

Stack = dict[str, tuple[str, Any]]

_MARKER = "asked_by_"  # looked for anywhere in a key, because re-export prefixes every key


def seat(stack: Stack) -> Stack:
    """The modules among whose nodes this one sits."""
    return dict(takewhile(lambda item: _MARKER not in item[0], stack.items()))


def _asker(stack: Stack) -> Stack:
    marked = {key.split(_MARKER, 1)[1]: entry for key, entry in stack.items() if _MARKER in key}
    return {key: entry for key, entry in (marked or stack).items() if key}


def _calls(stack: Stack) -> list[tuple[str, str]]:
    """Below the root: each module's path, and which call of it this is."""
    return [(path, key.partition("@")[2]) for key, (path, _) in stack.items() if path]


def _seat_of(node: Node) -> Stack:
    return seat(node.meta.get("nn_module_stack") or {})


def _has_a_seat(node: Node) -> bool:
    """torch has a stack for nodes that `unflatten` is to leave with whichever module is open."""
    stack = node.meta.get("nn_module_stack") or {}
    anywhere = any(key.startswith("_empty_nn_module_stack") for key in stack)
    return node.op not in ("placeholder", "output") and not anywhere


def reseat(graph: Graph, hoisted: Collection[Node], for_asserts: Collection[Node]) -> None:
    """Make the stacks of the `hoisted` nodes fit their position in `graph`.

    Those in `for_asserts` feed only asserts, so they may go with the module that starts next.
    """
    body = [node for node in graph.nodes if _has_a_seat(node)]
    # `unflatten` gives the calls of one module a single graph only while they have the same nodes.
    repeated = {path for node in body for path, call in _calls(_seat_of(node)) if call}
    runs = [list(run) for _, run in groupby(body, hoisted.__contains__)]
    for i, run in enumerate(runs):
        if run[0] not in hoisted:
            continue
        root = {key: entry for key, entry in _seat_of(run[0]).items() if not entry[0]}
        before = _seat_of(runs[i - 1][-1]) if i else root
        following = runs[i + 1][0] if i + 1 < len(runs) else None
        after = _calls(_seat_of(following)) if following else []
        shared = len(list(takewhile(lambda p: p[0] == p[1], zip(_calls(before), after))))  # noqa: B905
        # A module whose signature is preserved must start at its tracepoint.
        may_join = following is None or "tracepoint" not in str(following.target)
        for node in reversed(run):
            stack = node.meta.get("nn_module_stack") or {}
            asker = _calls(_asker(stack))
            may_join = may_join and node in for_asserts and stack == seat(stack)
            may_join = may_join and len(asker) >= shared and asker == after[: len(asker)]
            may_join = may_join and repeated.isdisjoint(path for path, _ in asker)
            if may_join:
                after = asker
            elif asker == _calls(before):
                node.meta["nn_module_stack"] = dict(before or stack)
            else:
                node.meta["nn_module_stack"] = {**before, **_marked(_asker(stack))}


def _marked(stack: Stack) -> Stack:
    root_type = next((type_ for path, type_ in stack.values() if not path), "")
    below_root = {_MARKER + key: entry for key, entry in stack.items() if entry[0]}
    return {_MARKER: ("", root_type), **below_root}
