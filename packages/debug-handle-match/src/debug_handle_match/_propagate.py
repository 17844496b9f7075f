"""Carry debug handles back from a lowered graph to the reference."""

from collections import defaultdict

from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Node

from ._errors import InputError
from ._graph import ops
from ._graph.align import pair
from ._graph.lineage import ancestors, descends, graphs, why_unrelated
from ._hooks.programs import leaves

#: ExecuTorch's UNSET_DEBUG_HANDLE, which its Inspector skips.
_UNSET = 0


def propagate_handles(
    reference: ExportedProgram | GraphModule, lowered: ExportedProgram | GraphModule
) -> dict[str, tuple[int, ...]]:
    """Give each op of `reference` the debug handles of the ops that it was lowered to.

    They are written to `node.meta["debug_handle"]`, as an int or, if there are several, a tuple in
    execution order. They are also returned by node name, which in a subgraph is `path.name`. An op
    that left nothing behind is marked with 0, as in ExecuTorch, and is not returned. Where a
    rewrite kept no metadata, the ops that it replaced are found between their matched neighbours,
    and share the handle of the op that replaced them.

    Raises:
        InputError: `lowered` comes from another model. The reference is then left as it was.
    """
    ours, theirs = _module(reference, "reference"), _module(lowered, "lowered")
    descent = ancestors(ours, theirs)
    if reason := why_unrelated(ours, theirs, descent) or _other_ends(reference, lowered):
        raise InputError(f"lowered does not come from the reference: {reason}")
    handles: dict[Node, dict[int, None]] = defaultdict(dict)
    related = {theirs.graph: ours.graph}
    for heir, sources in descent.items():
        related.setdefault(heir.graph, sources[0].graph)
        for node in sources:
            handles[node] |= _handles(heir)

    for new, old in related.items():
        top = new is theirs.graph
        roles = _roles(reference if top else None, old)
        given = {
            n: roles[r] for r, n in _roles(lowered if top else None, new).items() if r in roles
        }
        # A lowered graph returns its writes to buffers ahead of the user's outputs.
        ends = zip(*(reversed(leaves(g.output_node().args[0])) for g in (new, old)), strict=False)
        hints = {heir: nodes[-1] for heir, nodes in descent.items() if nodes[-1].graph is old}
        pairs = pair(
            old, new, given, hints, dict(e for e in ends if all(isinstance(n, Node) for n in e))
        )
        for node in old.nodes:
            if node in pairs and pairs[node] not in descent:
                _spread(node, _handles(pairs[node]), handles, pairs)

    found = {}
    for path, module in graphs(ours).items():
        for node in module.graph.nodes:
            if own := tuple(handles.get(node, ())):
                node.meta["debug_handle"] = own if len(own) > 1 else own[0]
                found[f"{path}.{node.name}".lstrip(".")] = own
            elif node.op not in ("placeholder", "output"):
                node.meta["debug_handle"] = _UNSET
            else:
                node.meta.pop("debug_handle", None)  # It would be from another lowering.
    return found


def _other_ends(reference: object, lowered: object) -> str | None:
    """How the inputs or outputs differ. A pass may change them, but then its lineage shows."""
    if not (isinstance(reference, ExportedProgram) and isinstance(lowered, ExportedProgram)):
        return None
    if descends(lowered.graph_module, reference.graph_module):
        return None
    (given, ours), (taken, theirs) = _sizes(reference), _sizes(lowered)
    if len(given) != len(taken):
        return f"it has {len(taken)} inputs, and the reference has {len(given)}"
    if given == taken and None not in given + ours + theirs and set(ours).isdisjoint(theirs):
        return f"its outputs have {theirs} elements, and the reference's have {ours}"
    return None


def _sizes(program: ExportedProgram) -> list[list[int | None]]:
    """The number of elements in each input, and in each output, where that is fixed."""
    sizes = {n.name: n.meta["val"].numel() for n in program.graph.nodes if ops.is_tensor(n)}
    fixed: dict[object, int] = {name: n for name, n in sizes.items() if isinstance(n, int)}
    ends = program.graph_signature.user_inputs, program.graph_signature.user_outputs
    return [[fixed.get(name) for name in names] for names in ends]


def _spread(
    last: Node, new: dict[int, None], handles: dict[Node, dict[int, None]], pairs: dict[Node, Node]
) -> None:
    todo = [last]
    while todo and new:
        node = todo.pop()
        if node.op == "call_function" and not handles[node] and (node is last or node not in pairs):
            handles[node] = dict(new)
            todo += node.all_input_nodes


def _handles(node: Node) -> dict[int, None]:
    found = node.meta.get("debug_handle", ops.producer(node).meta.get("debug_handle"))
    return dict.fromkeys(h for h in leaves(found) if h not in (None, _UNSET))


def _roles(program: object, graph: Graph) -> dict[str | int, Node]:
    """The placeholders: weights by name, and inputs by position."""
    nodes = graph.find_nodes(op="placeholder")
    if not isinstance(program, ExportedProgram):
        return dict(enumerate(nodes))
    specs = list(zip(nodes, program.graph_signature.input_specs, strict=True))
    inputs = [node for node, spec in specs if spec.kind == InputKind.USER_INPUT]
    return {**dict(enumerate(inputs)), **{s.target: node for node, s in specs if s.target}}


def _module(program: object, role: str) -> GraphModule:
    module = program.graph_module if isinstance(program, ExportedProgram) else program
    if not isinstance(module, GraphModule):
        raise InputError(
            f"{role} must be an ExportedProgram or a GraphModule, not {type(program).__name__}"
        )
    return module
