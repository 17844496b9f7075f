"""Find the nodes that have no origin."""

from dataclasses import dataclass

from torch.fx import Node

from . import _keys
from ._graphs import Program, graphs, is_operation, qualified_name, target_name
from ._origin import module_path, source_line
from ._table import table


@dataclass
class Coverage:
    """Counts of the operations of one module, those of its children aside."""

    nodes: int = 0
    with_origin: int = 0
    inferred: int = 0
    annotated: int = 0


class Audit(list[Node]):
    """The nodes with no origin. It prints as a table, and is empty if all is well."""

    def __init__(self, program: Program) -> None:
        #: Coverage by module path. "" is the root, along with nodes that name no module.
        self.modules: dict[str, Coverage] = {}
        self._paths = graphs(program)
        for graph in self._paths:
            for node in filter(is_operation, graph.nodes):
                self._count(node)

    def _count(self, node: Node) -> None:
        counts = self.modules.setdefault(module_path(node.meta), Coverage())
        counts.nodes += 1
        counts.annotated += bool(node.meta.get("custom"))
        if source_line(node.meta):
            counts.with_origin += 1
            counts.inferred += bool(node.meta.get(_keys.INFERRED))
        else:
            self.append(node)

    @property
    def total(self) -> int:
        """The number of operations in the program."""
        return sum(counts.nodes for counts in self.modules.values())

    def __repr__(self) -> str:
        header = ("module", "nodes", "with origin", "coverage", "inferred", "annotated")
        rows = [
            (
                path or "(root)",
                c.nodes,
                c.with_origin,
                f"{100 * c.with_origin // c.nodes}%",
                c.inferred,
                c.annotated,
            )
            for path, c in self.modules.items()
        ]
        parts = [table(header, rows)]
        if self:
            bare = [
                (qualified_name(n, self._paths[n.graph]), target_name(n), module_path(n.meta))
                for n in self
            ]
            parts.append(table(("no origin", "target", "module"), bare))
        parts.append(f"{self.total - len(self)} of {self.total} nodes have an origin")
        return "\n\n".join(parts)


def audit(program: Program) -> Audit:
    """The operations of `program` and of its subgraphs that have no origin.

    `assert not audit(program)` makes a test, and `print(audit(program))` a report.
    """
    return Audit(program)
