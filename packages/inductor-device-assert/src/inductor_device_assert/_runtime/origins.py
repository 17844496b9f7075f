"""Trace a NaN in a result back to the op that made it.

Each op that could make or discard a NaN is *watched*: its kernel sets a flag when its output holds
one. That alone is no failure. When a result holds one, the flags lead back to where it started.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from .._report.site import Site

KINDS = {"nan": ("a NaN", torch.isnan), "inf": ("an infinity", torch.isinf)}


def blame(
    result: Site,
    watches: Sequence[Site],
    flags: Sequence[int],
    inputs: Mapping[int, torch.Tensor] | None,
) -> Site:
    """The earliest flagged op or input from which flagged ops lead to the result."""
    reached: dict[int, Site] = {}
    unvisited = [result]
    while unvisited:
        for number in unvisited.pop().sources or ():
            if number not in reached and _is_flagged(watches[number], flags[number], inputs):
                reached[number] = watches[number]
                unvisited.append(watches[number])
    if not reached:
        return result
    first = min(reached)
    site = reached[first]
    inherited = site.inherited or result.inherited
    if site.sources is None:  # An input has no line, but the op that it spoiled has.
        readers = (reached[n] for n in sorted(reached) if first in (reached[n].sources or ()))
        site = replace(next(readers, result), args=site.args)
    return replace(site, crosses=result.crosses, inherited=inherited)


def _is_flagged(watch: Site, flag: int, inputs: Mapping[int, torch.Tensor] | None) -> bool:
    """Kernels don't watch parameters, which can be looked at once something has failed."""
    if watch.parameter is None:
        return bool(flag)
    position, kind = watch.parameter
    return inputs is not None and bool(KINDS[kind][1](inputs[position]).any())
