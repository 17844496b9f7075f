"""Keep metadata through a pass that edits a graph in place."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch.fx import Node

from . import _keys
from ._folding import foldable, keep_folded
from ._graphs import Program, is_operation
from ._inherit import (
    agreed,
    combine,
    fill,
    fill_from_neighbours,
    has_place,
    lineage,
    other_places,
    place_like,
    without,
)
from ._origin import annotation_of
from ._rewrite import Rewrite, watching


@contextmanager
def propagating(program: Program) -> Iterator[None]:
    """When the block ends, the nodes made in it inherit from the nodes that they replaced.

    A node that replaces several keeps all their origins, and the annotation keys on which they
    agree. One that replaces none is placed with its input, or else with its user. Whatever the
    pass itself put in a new node's `meta` stays. Subgraphs are covered too.
    """
    norms = foldable(program)
    with watching(program) as rewrites:
        yield
    for rewrite in rewrites:
        settle(rewrite)
    keep_folded(norms, program)


def settle(rewrite: Rewrite, withheld: Collection[str] = (), copied: bool = False) -> None:
    """Label the new nodes of `rewrite`, leaving alone the annotation keys in `withheld`.

    `copied` says that the pass copies one replaced node's metadata blindly, as Inductor's do.
    """
    for survivor, twins in rewrite.duplicates():
        if has_place(survivor) and (twins := list(filter(has_place, twins))):
            _record_merge(survivor, [survivor, *twins], withheld)
            ancestry = lineage(twins)["from_node"]
            survivor.meta["from_node"] = [*survivor.meta.get("from_node", ()), *ancestry]
    unplaced = dict.fromkeys(rewrite.new_nodes)
    for group, replaced in rewrite.replacements():
        sources = list(filter(has_place, replaced))
        inherited = combine(sources) | lineage(sources) if sources else {}
        traces = {source.stack_trace for source in sources}
        # Replacing a weight is no reason to stay bare. Replacing a bare operation is.
        for node in group if any(map(is_operation, replaced)) else ():
            if node.stack_trace not in traces and _lender(node):
                continue
            if copied and len(sources) > 1:
                _record_merge(node, sources, withheld)
            fill(node, inherited, withheld)
            del unplaced[node]
    for node in unplaced:
        if lender := _lender(node):
            place_like(node, lender, withheld)
            node.meta[_keys.INFERRED] = True
    fill_from_neighbours(list(unplaced), withheld)


def _lender(node: Node) -> Node | None:
    """The neighbour whose trace alone the pass gave to `node`. The rest must match that trace."""
    if not node.stack_trace or "nn_module_stack" in node.meta or "custom" in node.meta:
        return None
    neighbours = (*node.all_input_nodes, *node.users)
    lenders = (n for n in neighbours if "nn_module_stack" in n.meta or "custom" in n.meta)
    return next((n for n in lenders if n.stack_trace == node.stack_trace), None)


def _record_merge(node: Node, sources: list[Node], withheld: Collection[str]) -> None:
    """`node` bears the metadata of one of `sources`, but stands for them all."""
    if others := other_places(node.meta, [source.meta for source in sources]):
        node.meta[_keys.MERGED] = others
    if annotation := annotation_of(node.meta):
        annotations = [annotation_of(source.meta) for source in sources]
        disputed = set().union(*annotations) - agreed(annotations).keys() - set(withheld)
        node.meta["custom"] = without(annotation, disputed)
