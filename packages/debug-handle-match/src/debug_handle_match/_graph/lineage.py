"""Follow `from_node` back from a rewritten graph to the reference."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from torch.fx import GraphModule, Node

from .._source import place


def graphs(module: GraphModule) -> dict[str, GraphModule]:
    """The module and its subgraphs, by path."""
    return {path: sub for path, sub in module.named_modules() if isinstance(sub, GraphModule)}


def ancestors(reference: GraphModule, rewritten: GraphModule) -> dict[Node, list[Node]]:
    """For each rewritten op, the ops of the reference that it came from, in subgraphs too.

    Each line of descent ends at its nearest node of the reference. The reference need not be the
    very graph that was rewritten: it may have been saved and loaded, or exported once more.
    """
    named = defaultdict(list)
    for path, module in graphs(reference).items():
        for node in module.graph.nodes:
            if node.op == "call_function":
                named[node.name, str(node.target)].append((path, node))

    def identify(source: Any, path: str, heir: Node) -> Node | None:
        namesakes = named.get((source.name, source.target), ())
        for _, node in namesakes:
            if id(node.graph) == source.graph_id:
                return node
        # Each pass numbers nodes afresh, so a name tells only along with the history behind it.
        twins = {
            where: node
            for where, node in namesakes
            if _same_history(source.from_node, node.meta.get("from_node"))
            and _same_line(node, heir)
        }
        return next(iter(twins.values())) if len(twins) == 1 else twins.get(path)

    found = {}
    for path, module in graphs(rewritten).items():
        for heir in module.graph.nodes:
            nearest: dict[Node, None] = {}
            visited = set()
            sources = list(heir.meta.get("from_node") or ()) if heir.op == "call_function" else []
            for source in sources:  # It grows as we go, a generation at a time.
                if id(source) not in visited:
                    visited.add(id(source))
                    if node := identify(source, path, heir):
                        nearest[node] = None
                    else:
                        sources += source.from_node
            if nearest:
                found[heir] = list(nearest)
    return found


def _same_history(first: Any, second: Any) -> bool:
    return all(a == b for a, b in zip_longest(_history(first), _history(second)))


def _history(sources: Any) -> Iterator[tuple[str, str]]:
    while sources:
        yield sources[0].name, sources[0].target
        sources = sources[0].from_node


def _same_line(node: Node, heir: Node) -> bool:
    """False if the two were written differently, as in two versions of a model's source."""
    ours, theirs = place(node).code, place(heir).code
    return ours == theirs or not (ours and theirs)
