"""`match`: pair a runtime's values with the ahead-of-time ones, by their debug handles."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from ._errors import InputError
from ._heap import settled
from ._judge.distance import distance

Handles = tuple[int, ...]


class Pair(NamedTuple):
    """An AOT output and the runtime's value for it, each with its key."""

    aot: Handles
    runtime: Handles
    aot_value: Any
    runtime_value: Any


class Unpaired(NamedTuple):
    side: Literal["aot", "runtime"]
    handles: Handles
    reason: str


class Matching(NamedTuple):
    pairs: list[Pair]
    unmatched: list[Unpaired]


class Sketch(NamedTuple):
    """Enough of a value to know it again."""

    #: Only values of the same kind can be paired. For a tensor, it is the shape and the dtype.
    kind: Hashable
    sample: torch.Tensor | None


@settled()
def match(aot: Mapping[Handles, Any], runtime: Mapping[Handles, tuple[Any, int]]) -> Matching:
    """Pair each runtime event with the AOT output that it ends in.

    The arguments are the dictionaries of ExecuTorch's Inspector. A key lists handles in execution
    order, so an op or an event ends in its last handle. `aot` holds each op's output. `runtime`
    holds what an event logged, and how many of those values, counted from the end, are outputs.

    Every key of both is in `pairs`, or in `unmatched` with a reason. An event is in both if only
    some of its outputs can be told apart.
    """
    ending: dict[int, Handles] = {}
    pairs, unmatched = [], []
    for key in aot:
        _check(key, "aot")
        # Of two ops that end in one handle, the one that is nothing else owns it.
        if key and (key[-1] not in ending or (len(key), key) < (len(r := ending[key[-1]]), r)):
            ending[key[-1]] = key
    for key, event in runtime.items():
        _check(key, "runtime")
        if not (isinstance(event, tuple) and len(event) == 2 and isinstance(event[1], int)):
            raise InputError(f"runtime[{key}] must be a pair: the values, and a count of outputs")
        logged, count = event
        is_empty = logged is None or (isinstance(logged, list | tuple) and not logged)
        if not key or is_empty or count < 1:
            reason = "it logged no output" if key else "it has no handle"
        elif count > 1:
            found, reason = _several(key, logged, count, ending, aot)
            pairs += found
        elif (ours := ending.get(key[-1])) is None:
            reason = f"it ends in handle {key[-1]}, and no AOT output does"
        elif (value := _single(logged, aot[ours])) is None:
            reason = f"it is not clear which of its {len(logged)} values is the output"
        else:
            pairs.append(Pair(ours, key, aot[ours], value))
            continue
        if reason:
            unmatched.append(Unpaired("runtime", key, reason))

    paired = {pair.aot for pair in pairs}
    if len(paired) < len(aot):
        covered = {handle for key in runtime for handle in key}
        for key in aot:
            if key not in paired:
                inside = key and key[-1] in covered
                reason = (
                    "it is inside an event, and not known to be an output"
                    if inside
                    else "no event ends in it"
                )
                unmatched.append(Unpaired("aot", key, reason))
    return Matching(pairs, unmatched)


def assign(
    outputs: Sequence[Sketch], candidates: Sequence[Sketch], *, complete: bool = True
) -> dict[int, int]:
    """For each output that can be told, the index of its candidate. Both are in execution order.

    Where there are as many of one kind on both sides, order decides, unless the list of candidates
    is not `complete`. Otherwise an output must be near one candidate, and plainly nearer to it
    than to any other value.
    """
    kinds: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, sketches in enumerate((outputs, candidates)):
        for index, one in enumerate(sketches):
            kinds[one.kind][side].append(index)
    found: dict[int, int] = {}
    for theirs, ours in kinds.values():
        if complete and len(theirs) == len(ours):
            found |= zip(theirs, ours, strict=True)
            continue
        gaps = {(i, j): _gap(outputs[i], candidates[j]) for i in theirs for j in ours}
        for i, j in sorted(gaps, key=lambda ij: (gaps[ij], -ij[1])):
            if gaps[i, j] > 0.1:
                break
            if i in found or j in found.values():
                continue
            rivals = (k for k in ours if gaps[i, k] < 4 * gaps[i, j] and k != j)
            if all(_gap(candidates[k], candidates[j]) == 0 for k in rivals):
                found[i] = j
    return found


def sketch(value: Any) -> Sketch:
    if isinstance(value, bool | int | float):
        return Sketch("number", torch.tensor([float(value)], dtype=torch.float64))
    if not isinstance(value, torch.Tensor):
        return Sketch(type(value).__name__, None)
    sample = value.detach().flatten()[:: value.numel() // 1024 * 2 + 1].clone()
    return Sketch((tuple(value.shape), value.dtype), sample)


def _gap(first: Sketch, second: Sketch) -> float:
    return math.inf if first.sample is None else distance(first.sample, second.sample)


def _single(logged: Any, ours: Any) -> Any:
    """The one output among the values that an event logged, which may include its inputs."""
    if not isinstance(logged, list | tuple):
        return logged
    if isinstance(ours, list | tuple):  # An op with several results.
        return logged[-1] if isinstance(logged[-1], list | tuple) else logged[-len(ours) :]
    if len(logged) == 1:
        return logged[0]
    kind = sketch(ours).kind
    return next((value for value in reversed(logged) if sketch(value).kind == kind), None)


def _several(
    key: Handles, logged: Any, count: int, ending: dict[int, Handles], aot: Mapping[Handles, Any]
) -> tuple[list[Pair], str]:
    """The pairs of an event with several outputs, and why some are missing, if they are."""
    if not isinstance(logged, list | tuple) or len(logged) < count:
        return [], f"it has {count} outputs, but logged fewer values"
    outputs = list(logged[-count:])
    handles = list(dict.fromkeys(reversed(key)))[::-1]
    # A candidate is an op's key, and which of the op's results it is.
    owners: list[tuple[Handles | None, int | None]] = []
    sketches = []
    for handle in handles:
        ours = ending.get(handle)
        value = None if ours is None else aot[ours]
        several = isinstance(value, list | tuple)
        for index, part in enumerate(value) if several else [(None, value)]:  # type: ignore[arg-type]
            owners.append((ours, index))
            sketches.append(sketch(part))
    theirs = [sketch(output) for output in outputs]
    if len(owners) == count:
        found = dict(enumerate(range(count)))
    else:
        found = assign(theirs, sketches, complete=all(ours for ours, _ in owners))
        # Whatever else an event returns, it returns the result of its last op.
        last = len(owners) - 1
        are_free = count - 1 not in found and last not in found.values()
        if are_free and theirs[-1].kind == sketches[last].kind:
            found[count - 1] = last
    pairs = [
        Pair(ours, key, aot[ours] if index is None else aot[ours][index], outputs[i])
        for i, j in sorted(found.items())
        for ours, index in [owners[j]]
        if ours is not None
    ]
    missing = count - len(pairs)
    reason = f"{missing} of its {count} outputs belong to no known AOT output"
    return pairs, reason if missing else ""


def _check(key: object, side: str) -> None:
    if not isinstance(key, tuple):
        raise InputError(f"the keys of {side} must be tuples of handles, such as (3,), not {key!r}")
