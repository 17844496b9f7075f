"""Pair each node of the reference with the node of a rewritten graph that holds the same value.

Metadata says where a node came from, which is not always what it holds: a convolution that has
absorbed a batch norm still calls itself the convolution. So the graph has the last word. What an
op reads in the rewritten graph stands for what the same op reads in the reference.
"""

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping
from typing import Any

from torch.fx import Graph, Node, map_arg

from .._errors import InputError
from .._hooks.programs import leaves
from .._source import place
from . import ops
from .lineage import ancestors
from .model import Model


def align(reference: Model, candidate: Model, hidden: Container[Node] = ()) -> dict[Node, Node]:
    """Map nodes of the reference to their counterparts, none of which is `hidden`."""
    if len(reference.outputs) != len(candidate.outputs):
        raise InputError(
            f"the candidate has {len(candidate.outputs)} outputs,"
            f" and the reference has {len(reference.outputs)}"
        )
    state = {spec.target: node for node, spec in reference.specs.items() if spec.target}
    given = {node: state[s.target] for node, s in candidate.specs.items() if s.target in state}
    given |= zip(candidate.inputs, reference.inputs, strict=False)
    descent = ancestors(reference.program.graph_module, candidate.program.graph_module)
    hints = {}
    for heir, sources in descent.items():
        ours = [reference.copies[node] for node in sources if node in reference.copies]
        if heir in candidate.copies and (ours := [n for n in ours if n in reference.order]):
            hints[candidate.copies[heir]] = max(ours, key=reference.order.__getitem__)
    ends = {
        theirs: ours
        for theirs, ours in zip(candidate.outputs, reference.outputs, strict=True)
        if isinstance(ours, Node) and isinstance(theirs, Node)
    }
    stale = reference.memory.tangled & reference.memory.overwritten
    return pair(reference.graph, candidate.graph, given, hints, ends, hidden, stale)


def pair(
    reference: Graph,
    candidate: Graph,
    given: Mapping[Node, Node],
    hints: Mapping[Node, Node],
    ends: Mapping[Node, Node],
    hidden: Container[Node] = (),
    stale: Container[Node] = (),
) -> dict[Node, Node]:
    """`given`, `hints` and `ends` map the candidate's placeholders, ops and outputs to ours.

    A reader of a `stale` node sees a later write, so it says nothing about that node's own value.
    """
    guesses = _forward(reference, candidate, given, {**_same_places(reference, candidate), **hints})
    claimed = set(guesses.values())
    guesses = {n: _after_folding(guess, claimed) for n, guess in guesses.items()}
    read_as: dict[Node, list[Node | None]] = defaultdict(list)
    claims: dict[Node, dict[Node, tuple[bool, bool]]] = defaultdict(dict)
    for node in reversed(candidate.nodes):
        if node.op != "call_function":
            continue
        guess, votes = guesses.get(node), set(read_as[node])
        vote = next(iter(votes)) if len(votes) == 1 else None
        if vote is not None and (vote in stale or not _alike(node, vote)):
            vote = None
        moves = vote is not None and (guess is None or vote not in claimed)
        ours = ends.get(node) or (vote if moves else guess)
        if ours is not None and node not in hidden and _alike(node, ours):
            claims[ours][node] = (ours in votes or node in ends, ours is guess)
        for theirs, read in _operands(node, ours):
            read_as[theirs].append(read)

    pairs = {}
    for ours, rivals in claims.items():
        best = max(rivals, key=rivals.__getitem__)  # Of equals, the last in the graph.
        inserted = not rivals[best][1] and any(guessed for _, guessed in rivals.values())
        # An op put between two others could be the fault of either, so both go in one region.
        between = inserted and len(ours.users) == 1
        if not between and (ours.op == "call_function" or ops.dequantizes(best)):
            pairs[ours] = _as_all_read_it(best, rivals)
    return pairs | {ours: theirs for theirs, ours in ends.items()}


def _as_all_read_it(node: Node, rivals: Container[Node]) -> Node:
    """If some op reads a value before it is quantized, that op must be judged on what it read."""
    if ops.dequantizes(node) and ops.quantizes(quantize := node.all_input_nodes[0]):
        source = quantize.all_input_nodes[0]
        readers = (user for user in source.users if ops.is_tensor(user))
        if source in rivals and not all(map(ops.quantizes, readers)):
            return source
    return node


def _forward(
    reference: Graph, candidate: Graph, given: Mapping[Node, Node], hints: Mapping[Node, Node]
) -> dict[Node, Node]:
    """A first guess for each node: the same op on the same inputs, or else its metadata."""
    calls = defaultdict(list)
    for node in reference.nodes:
        if node.op == "call_function":
            calls[_call(node, lambda read: read)].append(node)
    guesses, taken = dict(given), set()
    for node in candidate.nodes:
        if node.op != "call_function":
            continue
        hint, twins = hints.get(node), calls.get(_call(node, guesses.get), [])
        guess = hint if hint in twins else next((n for n in twins if n not in taken), hint)
        if (ops.quantizes(node) or ops.dequantizes(node)) and not twins:
            guess = guesses.get(node.all_input_nodes[0])
        if guess is not None:
            guesses[node] = guess
            taken.add(guess)
    return guesses


def _after_folding(guess: Node, claimed: Container[Node]) -> Node:
    """If the candidate has no op for the norm that follows `guess`, the op has absorbed it."""
    norms = [
        user for user in guess.users if "batch_norm" in ops.name(user) and user.args[0] is guess
    ]
    if (
        len(norms) != 1
        or len(guess.users) != 1
        or norms[0] in claimed
        or guess.op != "call_function"
    ):
        return guess
    return norms[0] if ops.is_tensor(norms[0]) else next(iter(norms[0].users), guess)


def _call(node: Node, translate: Any) -> Hashable:
    """Equal for two nodes that apply the same op to corresponding inputs."""
    return node.target, repr(map_arg((node.args, node.kwargs), translate))


def _same_places(reference: Graph, candidate: Graph) -> dict[Node, Node]:
    """Pair the ops of each line in order, where the line has as many of them on both sides."""
    lines: dict[Hashable, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
    for side, graph in enumerate((candidate, reference)):
        for node in graph.nodes:
            if node.op == "call_function" and ((where := place(node)).code or where.module):
                lines[where.module, where.code, ops.name(node)][side].append(node)
    pairs: dict[Node, Node] = {}
    for theirs, ours in lines.values():
        if len(theirs) == len(ours):
            pairs |= zip(theirs, ours, strict=True)
    return pairs


def _operands(node: Node, ours: Node | None) -> list[tuple[Node, Node | None]]:
    """Each input of `node`, with what `ours` reads in its place if it is the same op."""
    if ours is not None and ops.name(node) == ops.name(ours):
        mine, theirs = (
            [n for n in leaves(list(x.args)) if isinstance(n, Node)] for x in (node, ours)
        )
        if len(mine) == len(theirs):
            return list(zip(mine, theirs, strict=True))
    return [(read, None) for read in node.all_input_nodes]


def _alike(theirs: Node, ours: Node) -> bool:
    return ops.alike(theirs.meta.get("val"), ours.meta.get("val"))
