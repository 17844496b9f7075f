"""Trace a NaN in a result back to the op that made it.

Each op that could make or discard a NaN is watched: its kernel sets a flag when its output holds
one. That alone is no failure. When a result holds one, the flags lead back to where it started.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from .._ir.encoding import decode
from .._ir.site import Site
from .._runtime.failure import Failure
from . import held_error
from .held_error import KINDS, NanFailure


class Watch(NamedTuple):
    """A watched op or input, or a result."""

    site: Site
    sources: tuple[int, ...] | None = None
    """The watches through which a NaN could have come. An input has None."""
    parameter: tuple[int, str] | None = None
    """For a watch that the host does: the input's position, and "nan" or "inf"."""
    crosses: tuple[str, ...] = ()
    """For a result that crosses a graph break: which of those two it is tested for."""
    inherited: bool = False
    """Whether a NaN here may have come from an earlier graph."""


class NanDiagnosis:
    """A `_runtime.layout.Diagnosis`. It is given each `Watch` as a tuple, with its site encoded."""

    def __init__(self, watches: Sequence[Any], results: Mapping[int, Any]) -> None:
        self._watches = [Watch(decode(site), *rest) for site, *rest in watches]
        self._results = {n: Watch(decode(site), *rest) for n, (site, *rest) in results.items()}
        self.flag_count = len(watches)
        self.inputs = {watch.parameter[0] for watch in self._watches if watch.parameter}
        self.hold = held_error.hold

    def failure(
        self, number: int, flags: Sequence[int], inputs: Mapping[int, torch.Tensor] | None
    ) -> Failure | None:
        """That of the earliest flagged op or input from which flagged ops lead to the result."""
        if (result := self._results.get(number)) is None:
            return None
        reached: dict[int, Watch] = {}
        unvisited = [result]
        while unvisited:
            for at in unvisited.pop().sources or ():
                if at not in reached and _is_flagged(self._watches[at], flags[at], inputs):
                    reached[at] = self._watches[at]
                    unvisited.append(reached[at])
        first = min(reached, default=-1)
        origin = reached.get(first, result)
        site = origin.site
        if origin.sources is None:  # An input has no line, but the op that it spoiled has.
            readers = (reached[n] for n in sorted(reached) if first in (reached[n].sources or ()))
            site = replace(next(readers, result).site, args=site.args)
        return NanFailure(
            site, crosses=result.crosses, inherited=origin.inherited or result.inherited
        )


def _is_flagged(watch: Watch, flag: int, inputs: Mapping[int, torch.Tensor] | None) -> bool:
    """Kernels don't watch parameters, which can be looked at once something has failed."""
    if watch.parameter is None:
        return bool(flag)
    position, kind = watch.parameter
    return inputs is not None and bool(KINDS[kind][1](inputs[position]).any())
