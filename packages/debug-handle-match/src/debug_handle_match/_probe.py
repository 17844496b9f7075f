"""Lower the candidate with chosen values exposed, as often as the memory budget requires."""

import bisect
import functools
import gc
from collections.abc import Collection, Iterator
from typing import Any

from torch.fx import Node
from tqdm.auto import tqdm

from . import _expose, _ops
from ._align import align
from ._errors import BackendError
from ._heap import trim
from ._judge import Judge, Verdict
from ._model import Model
from ._reconcile import reconcile
from ._replay import plan, region
from ._tolerance import Limits
from .backends import Backend

#: Exposed values get this share of the budget. The rest is for the backend's own copy of them,
#: and for the copies that judging makes.
_SHARE = 4


class Probe:
    """Nodes are the reference's, wherever nothing else is said."""

    def __init__(
        self,
        reference: Model,
        candidate: Model,
        backend: Backend,
        limits: Limits,
        budget: float,
        bar: "tqdm[Any]",
    ) -> None:
        self.reference, self.candidate, self.backend = reference, candidate, backend
        self.budget, self.bar = budget / _SHARE, bar
        #: Why a node has no value of its own to show.
        self.reasons = _expose.unexposable(reference)
        if candidate is reference:
            pairs = {n: n for n in reference.graph.nodes if n.op == "call_function"}
        else:
            pairs = align(reference, candidate, _expose.unexposable(candidate))
        self.outputs = [node for node in reference.outputs if node in pairs]
        #: The candidate's node for each one that can be exposed, in order.
        self.pairs = {
            node: pairs[node]
            for node in reference.graph.nodes
            if node in pairs
            and (_ops.is_tensor(node) or node in self.outputs)
            and (node not in self.reasons or node in reference.inputs)
        }
        self.random = [node for node in self.pairs if _ops.is_random(node)]
        #: What the model writes to its inputs and buffers.
        self.state = [node for node in reference.state_updates() if node in self.pairs]
        #: What every lowering but the untouched one shows.
        self.pinned = dict.fromkeys([*self.outputs, *self.random, *self.state])
        declared = {n: c.meta["val"].dtype for n, c in self.pairs.items() if _ops.is_tensor(c)}
        self.judge = Judge(reference, limits, declared, self._quantized())
        self.notes: list[str] = []
        #: The pinned values of the last lowering that exposed every value, if one did.
        self.checked: dict[Node, Any] = {}
        self._whole: dict[Node, Any] = {}

    def run(self, nodes: Collection[Node] = ()) -> dict[Node, Any]:
        """One lowering, which gives the values of `nodes` and the pinned ones."""
        nodes = dict.fromkeys([*nodes, *self.pinned])
        values = self._lower(self.candidate, [self.pairs[node] for node in nodes])
        return {node: values[self.pairs[node]] for node in nodes}

    def run_untouched(self) -> dict[Node, Any]:
        """The outputs of the candidate as it was given."""
        as_is = Model(self.candidate.program, as_is=True)
        twins = zip(self.candidate.specs, as_is.specs, strict=True)
        as_is.values = {new: self.candidate.values[old] for old, new in twins}
        values = self._lower(as_is, [])
        ends = zip(self.reference.outputs, as_is.outputs, strict=True)
        return {ours: values[theirs] for ours, theirs in ends if ours in self.pairs}

    def examine_all(self) -> dict[Node, Verdict]:
        verdicts = self.examine(list(self.pairs))
        whole, self._whole = self._whole, {}
        self.checked = {node: whole[node] for node in self.pinned if whole}
        if self.candidate is self.reference:
            return verdicts
        rejudge = functools.partial(self.judge, whole) if whole else self.examine
        return reconcile(verdicts, rejudge, keep=self.pinned)

    def examine(self, targets: list[Node], hidden: Collection[Node] = ()) -> dict[Node, Verdict]:
        """Judge `targets`, given every value that they read but the `hidden` ones."""
        verdicts: dict[Node, Verdict] = {}
        batches = list(self._batches(targets, self.pairs.keys() - hidden))
        self.bar.total = max(self.bar.total, self.bar.n + len(batches) + (not hidden))
        for index, (batch, exposed) in enumerate(batches):
            try:
                seen = self.run(exposed)
            except BackendError:
                if not self._drop_unexposable(exposed):
                    raise
                rest = [n for nodes, _ in batches[index:] for n in nodes if n in self.pairs]
                return verdicts | self.examine(rest, hidden)
            verdicts |= self.judge(seen, batch, hidden)
            if len(batch) == len(self.pairs):
                self._whole = seen
            del seen
            if index + 1 < len(batches):
                gc.collect()  # Graphs are cycles, and a backend's may hold the values still.
                trim()
        return verdicts

    def _lower(self, model: Model, exposed: list[Node]) -> dict[Node, Any]:
        self.bar.total = max(self.bar.total, self.bar.n + 1)
        values = _expose.run(model, self.backend, exposed)
        self.bar.update()
        return values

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
            del self.pairs[bad]
            self.notes.append(f"{bad.name} shares a row, since with it exposed {error}")
        return dropped

    def _quantized(self) -> set[Node]:
        def quantization(model: Model) -> bool:
            return any(_ops.quantizes(n) or _ops.dequantizes(n) for n in model.graph.nodes)

        if quantization(self.reference) or not quantization(self.candidate):
            return set()
        known = set(self.pairs.values())
        return {
            ours
            for ours, theirs in self.pairs.items()
            if any(
                _ops.quantizes(node) or _ops.dequantizes(node)
                for node in region(self.candidate, theirs, known)[0]
            )
        }
