"""Which nodes share memory, and which of them write to it."""

from collections import defaultdict

from torch.fx import Graph, Node

from . import ops


class Memory:
    """Most in-place ops can be read as pure ones that return a changed copy.

    That fails where a value is read after another name for its memory was written, as `y` is
    after `y[0].zero_()`. Such nodes are *tangled*, and must run on memory that they really share.
    """

    def __init__(self, graph: Graph) -> None:
        #: The node that allocated each node's memory.
        self.base: dict[Node, Node] = {}
        #: The inputs that each in-place op changes.
        self.writes: dict[Node, list[Node]] = {}
        #: For each read, the last write to tangled memory that it must see.
        self._after: dict[Node, list[Node]] = defaultdict(list)
        last_write: dict[Node, Node] = {}
        sees: dict[Node, Node | None] = {}
        tangled_bases = set()
        for node in graph.nodes:
            for read in node.all_input_nodes:
                write = last_write.get(self.base[read])
                if write is not sees[read] and write is not None:
                    tangled_bases.add(self.base[read])
                    self._after[node].append(write)
            source = ops.aliased(node)
            self.base[node] = self.base[source] if source else node
            if source and ops.name(node) == "as_strided":  # It reads past the view it is given.
                tangled_bases.add(self.base[node])
            if changed := ops.written(node):
                self.writes[node] = changed
                last_write.update((self.base[read], node) for read in changed)
            sees[node] = last_write.get(self.base[node])
        self.tangled = {node for node, base in self.base.items() if base in tangled_bases}
        #: The nodes whose value is changed by a later write.
        self.overwritten = {
            node for node, base in self.base.items() if last_write.get(base) is not sees[node]
        }
        #: The last write to each input, buffer or parameter.
        self.lasting_writes = {w for base, w in last_write.items() if base.op == "placeholder"}

    def needs(self, node: Node) -> list[Node]:
        """The nodes that must run before `node`."""
        return node.all_input_nodes + self._after.get(node, [])
