"""Tell a fault from the rounding error of a badly conditioned op, such as a cancelling sum."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from .._graph.model import Model
from . import indices
from .distance import difference, finite, numbers
from .replay import Failure, replay
from .tolerance import Tolerance

_TRIALS = 8


@dataclass
class Suspect:
    """A value outside the plain tolerance. Badly conditioned ops may yet explain it."""

    tolerance: Tolerance
    got: torch.Tensor
    want: torch.Tensor
    #: The most that each element has moved under jitter. NaN where its finiteness changed.
    noise: torch.Tensor


def unexplained(
    model: Model, suspects: Mapping[Node, Suspect], known: Mapping[Node, Any]
) -> dict[Node, torch.Tensor]:
    """For each suspect that rounding does not explain, which of its elements are wrong."""
    over: dict[Node, torch.Tensor] = {}
    for trial in range(0, _TRIALS if suspects else 0, 2):
        _shake(model, suspects, known, trial)
        _shake(model, suspects, known, trial + 1)
        over = {node: mask for node, s in suspects.items() if (mask := _outliers(s)).any()}
        suspects = {node: suspects[node] for node in over}
    return over


def _shake(
    model: Model, suspects: Mapping[Node, Suspect], known: Mapping[Node, Any], trial: int
) -> None:
    """Run the suspects' ops again on inputs moved by a rounding error, and note the effect.

    Trials come in pairs with opposite signs. The second pair repeats the first with every
    other input reversed, so that two inputs are sure to move both together and apart.
    """
    tolerances = {n: s.tolerance for s in suspects.values() for n in s.tolerance.nodes}
    generator = torch.Generator()

    def jitter(node: Node, read: Node, value: torch.Tensor) -> torch.Tensor:
        if node not in tolerances or not value.is_floating_point():
            return value
        given = read.op == "placeholder"
        size = tolerances[node].jitter(node, value, given=given, exact=given or read in known)
        if size < torch.finfo(value.dtype).eps / 2:
            return value
        flips = trial + (trial // 2 == 1) * node.all_input_nodes.index(read)
        generator.manual_seed(
            max(trial // 2, 1) + _TRIALS * (model.order[node] * 1009 + model.order[read])
        )
        signs = torch.randint(2, value.shape, generator=generator, dtype=torch.int8) * 2 - 1
        wide, most = numbers(value), torch.finfo(value.dtype).max
        moved = wide.addcmul(wide, signs.to(wide.device), value=size * (-1) ** flips)
        moved = torch.where(wide.isfinite(), moved.clamp_(-most, most), wide)
        return torch.empty_like(value).copy_(moved)

    for node, ours, indexed in replay(model, suspects, known, jitter):
        suspect = suspects[node]
        if isinstance(ours, Failure) or isinstance(indexed, Failure):
            continue
        if indexed is not None:
            ours = indices.pick(node, indexed, ours)
        if (shaken := numbers(ours)).shape == suspect.want.shape:
            moved = difference(shaken, suspect.want)
            torch.maximum(suspect.noise, moved.where(moved < math.inf, math.nan), out=suspect.noise)


def _outliers(suspect: Suspect) -> torch.Tensor:
    """The elements whose error is more than the tolerance and the jitter can explain."""
    noise = finite(suspect.noise)
    if suspect.tolerance.spreads:
        # A few trials can leave an element still by chance. Its row or column tells what is usual.
        dims = [dim for dim in range(noise.dim()) if dim != suspect.tolerance.channels]
        for usual in [noise.median(dim, keepdim=True).values for dim in dims]:
            noise = torch.maximum(noise, usual)
    gap = difference(suspect.got, suspect.want)
    borderline = suspect.noise.isnan() & gap.isinf()
    return (gap > suspect.tolerance.allowed(suspect.want) + 2 * noise) & ~borderline
