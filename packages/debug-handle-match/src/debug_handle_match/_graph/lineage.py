"""Follow `from_node` back from a rewritten graph to the reference."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from torch.fx import GraphModule, Node

from .._source import is_library, place
from . import ops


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


def why_unrelated(
    reference: GraphModule, rewritten: GraphModule, descent: Mapping[Node, list[Node]]
) -> str | None:
    """What shows that `rewritten` was traced from another model, if anything does.

    Names can't tell, since every model has a `linear`. An op that a pass has added says nothing
    either. But one that was traced from a model has its line, which the reference must know.
    """
    weights = _weights(reference)
    for name, theirs in _weights(rewritten).items():
        ours = weights.get(name, theirs)
        if ours.dtype == theirs.dtype and ours.numel() != theirs.numel():
            return f"its weight {name} has the shape {list(theirs.shape)}, not {list(ours.shape)}"
    known: dict[tuple[str, str], set[str]] = defaultdict(set)
    for node in _traced(reference):
        known[_line(node)] |= {ops.name(ops.producer(node)), _function(node)}

    def is_foreign(node: Node) -> bool:
        kinds = known.get(_line(node))
        if kinds is None:
            return True
        return bool(_function(node)) and kinds.isdisjoint({ops.name(node), _function(node)})

    traced = list(_traced(rewritten))
    foreign = [node for node in traced if node not in descent and is_foreign(node)]
    if known and len(foreign) > len(traced) / 10:  # A pass may bring a few that it has traced.
        return (
            f"{len(foreign)} of its {len(traced)} ops are not the reference's, such as"
            f" {foreign[0].name} at {place(foreign[0])}"
        )
    return None


def descends(rewritten: GraphModule, reference: GraphModule) -> bool:
    """Whether it was made from this very graph, rather than from a copy or another export."""
    chains = (_chain(node.meta.get("from_node")) for node in rewritten.graph.nodes)
    return any(source.graph_id == id(reference.graph) for chain in chains for source in chain)


def _traced(module: GraphModule) -> Iterator[Node]:
    """The ops that have a line of source, less those of quantization."""
    for sub in graphs(module).values():
        for node in sub.graph.nodes:
            is_op = node.op == "call_function" and ops.is_tensor(node)
            if is_op and place(node).code and not ops.is_quantized(ops.producer(node)):
                yield node


def _line(node: Node) -> tuple[str, str]:
    """Which of torch's own lines is recorded depends on how the model was exported."""
    where = place(node)
    return where.module, "" if is_library(where.filename) else where.code


def _function(node: Node) -> str:
    """The function that the model called for this op. A graph's own call of an op is none."""
    kind, _, name = str(node.meta.get("torch_fn", [""])[-1]).partition(".")
    return "" if "OpOverload" in kind else name


def _weights(module: GraphModule) -> dict[str, Any]:
    """The traced value of each parameter, whether it is an input or an attribute of the graph."""
    return {
        node.name.removeprefix("p_").lstrip("_"): node.meta["val"]
        for node in module.graph.nodes
        if node.op == "get_attr" or (node.op == "placeholder" and node.name.startswith("p_"))
        if ops.is_tensor(node) and all(isinstance(n, int) for n in node.meta["val"].shape)
    }


def _same_history(first: Any, second: Any) -> bool:
    ours, theirs = ([(s.name, s.target) for s in _chain(sources)] for sources in (first, second))
    return ours == theirs


def _chain(sources: Any) -> Iterator[Any]:
    while sources:
        yield sources[0]
        sources = sources[0].from_node


def _same_line(node: Node, heir: Node) -> bool:
    """False if the two were written differently, as in two versions of a model's source."""
    return _line(node)[1] == _line(heir)[1] or not (place(node).code and place(heir).code)
