"""Work out which nodes of a graph each new node replaces."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch.fx import Graph, Node

from ._graphs import Program, graphs, is_operation, target_name
from ._hooks.edits import listening


_UNPACKING = re.compile(r"(aten\.)?(getitem|slice|select|narrow|split|split_with_sizes|chunk|unbind)\b")


class Rewrite:
    """The edits made to one graph. Time and memory are linear in the graph and the edits."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        #: Pairs of a node and the old one that took over from it because it does the same.
        self.duplicates: dict[Node, Node] = {}
        self._inputs_before = {node: node.all_input_nodes for node in graph.nodes}
        self._inputs_when_erased: dict[Node, list[Node]] = {}
        # A new node, and the nodes whose uses it took. The nodes of one group share the dict.
        self._stands_for: dict[Node, dict[Node, None]] = {}
        self._replaced: set[Node] = set()

    def replaced(self, old: Node, new: Node) -> None:
        self._replaced.add(old)
        if new not in self._inputs_before:
            self._claim(old, new)
        elif (old.op, old.target, old.args, old.kwargs) == (new.op, new.target, new.args, new.kwargs):
            self.duplicates[old] = new

    def erasing(self, node: Node) -> None:
        self._inputs_when_erased[node] = node.all_input_nodes

    def _claim(self, old: Node, new: Node) -> None:
        """`new`, and the new nodes that feed it, were made to replace `old`."""
        whole = new
        while whole not in self._stands_for and whole.all_input_nodes and _unpacks(whole):
            whole = whole.all_input_nodes[0]
        group = self._stands_for.get(whole)
        # A node that old's own input was replaced by is a step before `old`, not a share of it.
        if group and old not in group and self._is_beside(old, whole, group):
            if len(group) == 1:
                group = self._regroup(whole, group, dict(group))
            group[old] = None
        self._regroup(new, None, {old: None})

    def _is_beside(self, old: Node, whole: Node, group: dict[Node, None]) -> bool:
        """Whether `whole` computes `old` along with `group`, as when two layers become one."""
        earlier = (n in group or self._stands_for.get(n) is group for n in old.all_input_nodes)
        return old is not whole and not any(earlier)

    def _regroup(
        self, last: Node, was: dict[Node, None] | None, group: dict[Node, None]
    ) -> dict[Node, None]:
        """Move `last`, and the new nodes of its group that feed it, into `group`."""
        stack = [last]
        while stack:
            node = stack.pop()
            is_new = node not in self._inputs_before and node not in group
            if is_new and self._stands_for.get(node) is was:
                self._stands_for[node] = group
                stack += node.all_input_nodes
        return group

    def new_nodes(self) -> list[Node]:
        return [n for n in self.graph.nodes if n not in self._inputs_before and is_operation(n)]

    def replacements(self) -> Iterator[tuple[list[Node], list[Node]]]:
        """Each group of new nodes, with the old nodes that it replaces, the last of these first."""
        present = dict.fromkeys(self.graph.nodes)
        self._claim_rewired_inputs(present)
        groups: dict[int, list[Node]] = {}
        for node, group in self._stands_for.items():
            if node in present:
                groups.setdefault(id(group), []).append(node)
        gone = self._gone(present) if groups else set()
        for members in groups.values():
            # If the old node lives on, the group was inserted after it and replaces nothing.
            if last := [old for old in self._stands_for[members[0]] if old in gone]:
                yield members, self._nodes_behind(last, gone)

    def _claim_rewired_inputs(self, present: dict[Node, None]) -> None:
        """Assigning to `node.args` calls no hook, so compare the inputs with what they were."""
        if all(node in self._inputs_before or node in self._stands_for for node in present):
            return
        for user, before in self._inputs_before.items():
            if user in present and (now := user.all_input_nodes) != before:
                dropped, added = dict.fromkeys(before), dict.fromkeys(now)
                pairs = zip(
                    (node for node in before if node not in added),
                    (node for node in now if node not in dropped),
                    strict=False,
                )
                for old, new in pairs:
                    self._replaced.add(old)
                    self._claim(old, new)

    def _gone(self, present: dict[Node, None]) -> set[Node]:
        """The erased nodes, and those that the edits left for dead code elimination."""
        gone = {n for n in (*self._inputs_before, *self._inputs_when_erased) if n not in present}
        for node in reversed(present):
            was_used = node.users or node in self._replaced
            if was_used and node in self._inputs_before and gone.issuperset(node.users):
                gone.add(node)
        return gone

    def _nodes_behind(self, queue: list[Node], gone: set[Node]) -> list[Node]:
        """Extend `queue` with the nodes that went with them, and have no replacement of their own."""
        seen = set(queue)
        for node in queue:
            inputs = self._inputs_when_erased.get(node) or node.all_input_nodes
            # A node made and erased within the block leads on to those that it replaced.
            earlier = self._stands_for.get(node, ())
            for other in (*earlier, *(n for n in inputs if n not in self._replaced)):
                if other in gone and other not in seen:
                    seen.add(other)
                    queue.append(other)
        return queue


def _unpacks(node: Node) -> bool:
    return bool(_UNPACKING.match(target_name(node)))


@contextmanager
def watching(program: Program) -> Iterator[list[Rewrite]]:
    """Record the edits made to each graph of `program` within the block."""
    rewrites = [Rewrite(graph) for graph in graphs(program)]
    with ExitStack() as stack:
        for rewrite in rewrites:
            stack.enter_context(listening(rewrite.graph, rewrite.replaced, rewrite.erasing))
        yield rewrites
