"""Keep metadata through a pass that edits a graph in place."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch.fx import Node

from . import _keys
from ._graphs import Program, is_operation
from ._inherit import agreed, combine, fill, fill_from_neighbours, has_place, lineage, other_places
from ._rewrite import Rewrite, watching


@contextmanager
def propagating(program: Program) -> Iterator[None]:
    """When the block ends, the nodes made in it inherit from the nodes that they replaced.

    A node that replaces several keeps all their origins, and the annotation keys on which they
    agree. One that replaces none is placed with its input, or else with its user. Whatever the
    pass itself put in a new node's `meta` stays. Subgraphs are covered too.
    """
    with watching(program) as rewrites:
        yield
    for rewrite in rewrites:
        settle(rewrite)


def settle(rewrite: Rewrite, withheld: Collection[str] = (), copied: bool = False) -> None:
    """Label the new nodes of `rewrite`, leaving alone the annotation keys in `withheld`.

    `copied` says that the pass copies one replaced node's metadata blindly, as Inductor's do.
    """
    _merge_duplicates(rewrite.duplicates, withheld)
    if not (new_nodes := rewrite.new_nodes()):
        return
    placed = set()
    for group, replaced in rewrite.replacements():
        if not (sources := [node for node in replaced if has_place(node)]):
            # Replacing a weight is no reason to stay bare. Replacing a bare operation is.
            placed.update(group if any(map(is_operation, replaced)) else ())
            continue
        inherited = combine(sources) | lineage(sources)
        for node in filter(is_operation, group):
            if copied and len(sources) > 1:
                _record_merge(node, sources, withheld)
            fill(node, inherited, withheld)
        placed.update(group)
    fill_from_neighbours([node for node in new_nodes if node not in placed], withheld)


def _merge_duplicates(duplicates: dict[Node, Node], withheld: Collection[str]) -> None:
    absorbed: dict[Node, list[Node]] = {}
    for old, survivor in duplicates.items():
        if not old.users and has_place(old) and has_place(survivor):
            absorbed.setdefault(survivor, []).extend([old, *absorbed.pop(old, ())])
    for survivor, others in absorbed.items():
        _record_merge(survivor, [survivor, *others], withheld)
        ancestry = lineage(others)["from_node"]
        survivor.meta["from_node"] = [*survivor.meta.get("from_node", ()), *ancestry]


def _record_merge(node: Node, sources: list[Node], withheld: Collection[str]) -> None:
    """`node` bears the metadata of one of `sources`, but stands for them all."""
    if others := other_places(node.meta, [source.meta for source in sources]):
        node.meta[_keys.MERGED] = others
    if annotation := node.meta.get("custom"):
        annotations = [source.meta.get("custom") or {} for source in sources]
        disputed = set().union(*annotations) - agreed(annotations).keys() - set(withheld)
        node.meta["custom"] = {k: v for k, v in annotation.items() if k not in disputed}
