"""Work out which nodes of a graph each new node replaces.

However a pass replaces a node, the users of that node end up with another input in its place. So
it is enough to compare each node's arguments at its birth with those at its death, or at the end.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

from torch.fx import Graph, Node, map_arg

from ._graphs import Program, graphs, is_operation, target_name
from ._hooks.edits import listening

Arguments = tuple[Any, Any]

_UNPACKING = re.compile(r"(aten\.)?(getitem|slice|select|narrow)\b")


class Rewrite:
    """The edits made to one graph. Read its results only once the edits are over."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._old = {node: (node.args, node.kwargs) for node in graph.nodes}
        self._created: dict[Node, Arguments] = {}
        self._erased: dict[Node, Arguments] = {}

    def created(self, node: Node) -> None:
        self._created[node] = node.args, node.kwargs

    def erasing(self, node: Node) -> None:
        self._erased[node] = node.args, node.kwargs

    @property
    def edited(self) -> bool:
        """Whether any node was made or erased."""
        return bool(self._created or self._erased)

    @cached_property
    def new_nodes(self) -> list[Node]:
        """The operations that were added, in graph order."""
        return [node for node in self.graph.nodes if node not in self._old and is_operation(node)]

    @cached_property
    def predecessors(self) -> dict[Node, dict[Node, None]]:
        """Each node that took over a use from other nodes, and those nodes."""
        found: dict[Node, dict[Node, None]] = {}
        for user, first in (*self._old.items(), *self._created.items()):
            last = self._last_arguments(user)
            if first[0] is last[0] and first[1] is last[1]:
                continue
            before, after = _inputs(first), _inputs(last)
            if len(before) != len(after):  # the positions mean nothing, so pair what differs
                kept = set(before) & set(after)
                before = [node for node in before if node not in kept]
                after = [node for node in after if node not in self._old and node not in kept]
            for was, now in zip(before, after, strict=False):
                if was is not now:
                    found.setdefault(now, {})[was] = None
        return found

    def duplicates(self) -> Iterator[tuple[Node, list[Node]]]:
        """Each old node that took over from old nodes which computed the same, with those."""
        for node, others in self.predecessors.items():
            if node in self._old and (twins := [n for n in others if self._are_twins(n, node)]):
                yield node, twins

    def replacements(self) -> Iterator[tuple[list[Node], list[Node]]]:
        """Each group of new nodes, with the old nodes that it replaces, the last of these first."""
        position = {node: i for i, node in enumerate(self.new_nodes)}
        replaced: dict[Node, list[Node]] = {}  # the nodes of one group share the list
        for node in reversed(self.new_nodes):
            users = sorted((n for n in node.users if n in replaced), key=position.__getitem__)
            # If its predecessor lives on, a node was inserted after that and replaces nothing.
            if last := [n for n in self.predecessors.get(node, ()) if n in self._gone]:
                replaced[node] = self._nodes_behind(last)
            elif len(users) > 1 and all(_UNPACKING.match(target_name(n)) for n in users):
                # One node now computes what several did, as when two layers become one.
                replaced[node] = list({old: None for user in users for old in replaced[user]})
            elif users:
                replaced[node] = replaced[users[0]]
        groups: dict[int, list[Node]] = {}
        for node, old_nodes in replaced.items():
            groups.setdefault(id(old_nodes), []).append(node)
        return ((group, replaced[group[0]]) for group in groups.values())

    def _last_arguments(self, node: Node) -> Arguments:
        return self._erased.get(node) or (node.args, node.kwargs)

    def _are_twins(self, old: Node, survivor: Node) -> bool:
        # Compared as text, because comparing symbolic arguments would add guards.
        return (
            old.target == survivor.target
            and old in self._gone
            and repr(self._last_arguments(old)) == repr(self._last_arguments(survivor))
        )

    @cached_property
    def _gone(self) -> set[Node]:
        """The erased nodes, and those that the edits left for dead code elimination."""
        gone = {*self._old, *self._created}.difference(self.graph.nodes)
        displaced = {node for nodes in self.predecessors.values() for node in nodes}
        feeders = {node for user in self._erased for node in _inputs(self._erased[user])}
        for node in reversed(self.graph.nodes):
            was_used = node.users or node in displaced or node in feeders
            if was_used and gone.issuperset(node.users):
                gone.add(node)
        return gone

    @cached_property
    def _succeeded(self) -> set[Node]:
        """The nodes whose uses passed, in any number of steps, to a node that is still there."""
        queue = [node for node in self.predecessors if node not in self._gone]
        found: set[Node] = set()
        for node in queue:
            earlier = self.predecessors.get(node, {}).keys() - found
            found |= earlier
            queue += earlier
        return found

    def _nodes_behind(self, queue: list[Node]) -> list[Node]:
        """The old nodes in `queue`, and those that went with them and have no successor."""
        seen = set(queue)
        for node in queue:
            if node in self._old:
                earlier = [n for n in _inputs(self._old[node]) if n not in self._succeeded]
            else:  # made and dropped within the block
                earlier = list(self.predecessors.get(node, ()))
            for other in earlier:
                if other in self._gone and other not in seen:
                    seen.add(other)
                    queue.append(other)
        return [node for node in queue if node in self._old]


def _inputs(arguments: Arguments) -> list[Node]:
    """The nodes among `arguments`, in order and with repeats."""
    found: list[Node] = []
    map_arg(arguments, found.append)
    return found


@contextmanager
def watching(program: Program) -> Iterator[list[Rewrite]]:
    """Record the edits made to each graph of `program` within the block."""
    rewrites = [Rewrite(graph) for graph in graphs(program)]
    with ExitStack() as stack:
        for rewrite in rewrites:
            stack.enter_context(listening(rewrite.graph, rewrite.created, rewrite.erasing))
        yield rewrites
