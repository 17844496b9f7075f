"""Work out which nodes of a graph each new node replaces."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch.fx import Graph, Node

from ._graphs import Program, graphs, is_operation
from ._hooks.edits import listening


class Rewrite:
    """The edits made to one graph. Time and memory are linear in the graph and the edits."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        #: Pairs of a node and the old one that took over from it because it does the same.
        self.duplicates: dict[Node, Node] = {}
        self._inputs_before = {node: node.all_input_nodes for node in graph.nodes}
        self._inputs_when_erased: dict[Node, list[Node]] = {}
        self._stands_for: dict[Node, Node] = {}  # a new node, and the node whose uses it took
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
        stack = [new]
        while stack:
            node = stack.pop()
            if node is not old and node not in self._inputs_before and node not in self._stands_for:
                self._stands_for[node] = old
                stack += node.all_input_nodes

    def new_nodes(self) -> list[Node]:
        return [n for n in self.graph.nodes if n not in self._inputs_before and is_operation(n)]

    def replacements(self) -> Iterator[tuple[list[Node], list[Node]]]:
        """Each group of new nodes, with the old nodes that it replaces, the last of these first."""
        present = dict.fromkeys(self.graph.nodes)
        self._claim_rewired_inputs(present)
        groups: dict[Node, list[Node]] = {}
        for node, old in self._stands_for.items():
            if node in present:
                groups.setdefault(old, []).append(node)
        gone = self._gone(present) if groups else set()
        for old, group in groups.items():
            # If `old` lives on, the group was inserted after it and replaces nothing.
            if old in gone:
                yield group, self._old_nodes_behind(old, gone)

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

    def _old_nodes_behind(self, last: Node, gone: set[Node]) -> list[Node]:
        queue, seen = [last], {last}
        for node in queue:
            inputs = self._inputs_when_erased.get(node)
            if inputs is None:
                inputs = node.all_input_nodes
            # A node made and erased within the block leads on to the one that it replaced.
            earlier = [self._stands_for[node]] if node in self._stands_for else []
            for other in (*earlier, *inputs):
                if other in gone and other not in seen:
                    seen.add(other)
                    queue.append(other)
        return queue


@contextmanager
def watching(program: Program) -> Iterator[list[Rewrite]]:
    """Record the edits made to each graph of `program` within the block."""
    rewrites = [Rewrite(graph) for graph in graphs(program)]
    with ExitStack() as stack:
        for rewrite in rewrites:
            stack.enter_context(listening(rewrite.graph, rewrite.replaced, rewrite.erasing))
        yield rewrites
