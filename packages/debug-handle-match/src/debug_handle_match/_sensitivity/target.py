"""Search for the fewest layers to leave in float."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Mapping

from torch.fx import Node

Heads = frozenset[Node]


def fewest(gains: Mapping[Heads, float], suffices: Callable[[Heads], bool]) -> Heads:
    """`gains` estimates what each set is worth in float. `suffices` makes a run to find out."""
    moves, done = [], Heads()
    while left := {heads - done for heads in gains if not heads <= done}:
        moves.append(_best(sorted(left, key=sorted), gains, done))
        done |= moves[-1]
    count = bisect.bisect(
        range(len(moves)), False, key=lambda n: suffices(Heads().union(*moves[:n]))
    )
    chosen = Heads().union(*moves[:count])
    for move in reversed(moves[: max(count - 1, 0)]):
        if suffices(chosen - move):
            chosen -= move
    return chosen


def _best(moves: list[Heads], gains: Mapping[Heads, float], done: Heads) -> Heads:
    """The move that gains most for each head that it adds."""
    waiting = defaultdict(list)
    for heads, gain in gains.items():
        if lacking := heads - done:
            waiting[min(lacking)].append((lacking, gain))

    def worth(move: Heads) -> float:
        found = (pair for head in move for pair in waiting.get(head, ()))
        return sum(gain for lacking, gain in found if lacking <= move) / len(move)

    return max(moves, key=worth)
