"""Lower the candidate with chosen values exposed, as often as the memory budget requires."""

import bisect
import functools
import gc
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch.fx import Node
from tqdm.auto import tqdm

from .._errors import BackendError
from .._graph import ops
from .._graph.model import Model
from .._heap import trim
from .._judge.judge import Judge, Verdict
from .._judge.reconcile import reconcile
from .._judge.replay import plan
from .._judge.tolerance import Limits
from .expose import unexposable

#: Exposed values get this share of the budget. The rest is for the backend's own copy of them,
#: and for the copies that judging makes.
_SHARE = 4


class Candidate(Protocol):
    """A model whose values can be seen. Here and below, nodes are the reference's."""

    #: The dtype of each value that it can show, or None for what is not a tensor.
    dtypes: dict[Node, torch.dtype | None]
    is_reference: bool

    def run(self, nodes: Collection[Node]) -> dict[Node, Any]: ...

    def untouched(self) -> AbstractContextManager[Callable[[], dict[Node, Any]]]:
        """Start a run with nothing exposed. Yields a function that waits for its outputs."""

    def quantized(self, nodes: Collection[Node]) -> set[Node]:
        """Those of `nodes` that it computes from quantized values, where the reference does not."""


class Probe:
    def __init__(
        self,
        reference: Model,
        candidate: Candidate,
        limits: Limits,
        budget: float,
        bar: "tqdm[Any]",
    ) -> None:
        self.reference, self.candidate = reference, candidate
        self.budget, self.bar = budget / _SHARE, bar
        #: Why a node has no value of its own to show.
        self.reasons = unexposable(reference)
        self.outputs = [node for node in reference.outputs if node in candidate.dtypes]
        #: The nodes whose values can be seen, in order.
        self.visible = dict.fromkeys(
            node
            for node in reference.graph.nodes
            if node in candidate.dtypes
            and (ops.is_tensor(node) or node in self.outputs)
            and (node not in self.reasons or node in reference.inputs)
        )
        self.random = [node for node in self.visible if ops.is_random(node)]
        #: What the model writes to its inputs and buffers.
        self.state = [node for node in reference.state_updates() if node in self.visible]
        #: What every lowering but the untouched one shows.
        self.pinned = dict.fromkeys([*self.outputs, *self.random, *self.state])
        declared = {node: dtype for node in self.visible if (dtype := candidate.dtypes[node])}
        self.judge = Judge(reference, limits, declared, candidate.quantized(self.visible))
        self.notes: list[str] = []
        #: The pinned values of the last lowering that exposed every value, if one did.
        self.checked: dict[Node, Any] = {}
        self._whole: dict[Node, Any] = {}

    def run(self, nodes: Collection[Node] = ()) -> dict[Node, Any]:
        """One lowering, which gives the values of `nodes` and the pinned ones."""
        self.bar.total = max(self.bar.total, self.bar.n + 1)
        values = self.candidate.run(dict.fromkeys([*nodes, *self.pinned]))
        self.bar.update()
        return values

    def examine_all(self) -> dict[Node, Verdict]:
        verdicts = self.examine(list(self.visible))
        whole, self._whole = self._whole, {}
        self.checked = {node: whole[node] for node in self.pinned if whole}
        if self.candidate.is_reference:
            return verdicts
        rejudge = functools.partial(self.judge, whole) if whole else self.examine
        return reconcile(verdicts, rejudge, keep=self.pinned)

    def examine(self, targets: list[Node], hidden: Collection[Node] = ()) -> dict[Node, Verdict]:
        """Judge `targets`, given every value that they read but the `hidden` ones."""
        verdicts: dict[Node, Verdict] = {}
        batches = list(self._batches(targets, self.visible.keys() - hidden))
        self.bar.total = max(self.bar.total, self.bar.n + len(batches) + (not hidden))
        for index, (batch, exposed) in enumerate(batches):
            try:
                seen = self.run(exposed)
            except BackendError:
                if not self._drop_unexposable(exposed):
                    raise
                rest = [n for nodes, _ in batches[index:] for n in nodes if n in self.visible]
                return verdicts | self.examine(rest, hidden)
            verdicts |= self.judge(seen, batch, hidden)
            if len(batch) == len(self.visible):
                self._whole = seen
            del seen
            if index + 1 < len(batches):
                gc.collect()  # Graphs are cycles, and a backend's may hold the values still.
                trim()
        return verdicts

    def _batches(
        self, targets: list[Node], known: set[Node]
    ) -> Iterator[tuple[list[Node], list[Node]]]:
        """Runs of `targets`, each with the values needed to judge it, which fit in the budget."""
        layouts = self.reference.layouts
        batch: list[Node] = []
        exposed: dict[Node, int] = {}
        total = 0
        for target in targets:
            visited = plan(self.reference, [target], known)
            needed = {n: layouts[n].nbytes if n in layouts else 0 for n in visited if n in known}
            more = sum(size for node, size in needed.items() if node not in exposed)
            if batch and total + more > self.budget:
                yield batch, list(exposed)
                batch, exposed, total, more = [], {}, 0, sum(needed.values())
            batch.append(target)
            exposed |= needed
            total += more
        if batch:
            yield batch, list(exposed)

    def _drop_unexposable(self, nodes: list[Node]) -> bool:
        """After a failure, find the values that the backend can't return, and do without them."""

        def failure(part: list[Node]) -> BackendError | None:
            try:
                self.run(part)
            except BackendError as error:
                return error
            return None

        nodes, good = [node for node in nodes if node not in self.pinned], 0
        dropped = False
        if failure([]):
            return False
        while error := failure(nodes):
            ends = range(len(nodes))
            good = bisect.bisect(
                ends, False, lo=good, hi=len(nodes) - 1, key=lambda i: bool(failure(nodes[: i + 1]))
            )
            bad, dropped = nodes.pop(good), True
            del self.visible[bad]
            self.notes.append(f"{bad.name} shares a row, since with it exposed {error}")
        return dropped
