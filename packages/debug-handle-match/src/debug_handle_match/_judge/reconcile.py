"""Merge wrong values into a later one, where that shows their errors to cancel.

A rewrite may change what a value means, say by moving a scale from one layer to the next. Both
layers then look wrong, and the region that holds both does not.
"""

from collections.abc import Callable, Collection, Mapping

from torch.fx import Node

from .judge import Verdict

#: Judges some values anew, as if some others had not been seen.
Rejudge = Callable[[list[Node], Collection[Node]], dict[Node, Verdict]]


def reconcile(
    verdicts: dict[Node, Verdict], rejudge: Rejudge, keep: Collection[Node]
) -> dict[Node, Verdict]:
    """The values in `keep` stay rows of their own."""
    merged: set[Node] = set()
    for last in sorted(verdicts):  # Nodes sort in execution order.
        verdict = verdicts[last]
        # An op that is far from its own inputs, yet near the reference, has undone something.
        if not (verdict.wrong and verdict.error < verdict.own_error / 2):
            continue
        between = _since_wrong(last, verdicts).difference(keep)
        if not between:
            continue
        rest = {node: other for node, other in verdicts.items() if node not in between}
        readers = [node for node, other in rest.items() if between.intersection(other.reads)]
        again = rejudge(readers, merged | between)
        harmed = any(v.skipped or v.wrong > verdicts[n].wrong for n, v in again.items())
        if last in again and again[last].own_error < verdict.own_error / 4 and not harmed:
            verdicts, merged = rest | again, merged | between
    return verdicts


def _since_wrong(last: Node, verdicts: Mapping[Node, Verdict]) -> set[Node]:
    """The values on the paths that lead to `last` from the nearest wrong ones."""
    before, todo = set(), [last]
    while todo:
        for read in verdicts[todo.pop()].reads:
            if read in verdicts and read not in before:
                before.add(read)
                todo += [] if verdicts[read].wrong else [read]
    found: set[Node] = set()
    for node in sorted(before):
        if verdicts[node].wrong or found.intersection(verdicts[node].reads):
            found.add(node)
    return found
