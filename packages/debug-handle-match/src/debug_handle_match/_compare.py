"""`compare`: lower a model with its values exposed, and judge each of them."""

import bisect
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from tqdm.auto import tqdm

from . import _expose, _ops, backends
from ._align import align
from ._distance import distance
from ._errors import BackendError, InputError, blaming
from ._judge import Judge, Verdict
from ._model import Model, inputs
from ._replay import plan, region, survey
from ._report import Report
from ._rows import report
from ._tolerance import Limits

BUDGET = 4 << 30
#: Exposed values get this share of the budget. The rest is for the backend's own copy of them,
#: and for the copies that judging makes.
_SHARE = 4


def compare(
    reference: ExportedProgram | torch.nn.Module,
    args: tuple[Any, ...] | None = None,
    candidate: ExportedProgram | torch.nn.Module | None = None,
    backend: str | backends.Backend = "xnnpack",
    *,
    kwargs: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    min_sqnr: float = Limits.min_sqnr,
    memory_budget: int = BUDGET,
    progress: bool | None = None,
) -> Report:
    """Run `candidate` on `backend`, and find the ops that disagree with `reference` in eager.

    Args:
        reference: The model that is taken to be right. Neither it nor the inputs are changed.
        args, kwargs: Its inputs. An `ExportedProgram` has its example inputs by default.
        candidate: A rewritten or quantized form of the reference. By default, the reference.
        backend: "eager", "inductor", "executorch", "xnnpack", the name of another that is
            installed, or a `backends.Backend`.
        rtol, atol: Allow each element `atol + rtol * abs(expected)`, instead of a tolerance that
            follows the dtype and the op. If only one is given, the other is 0.
        min_sqnr: A quantized op is a culprit if its own SQNR is under this many decibels.
        memory_budget: The most bytes of intermediate values to hold at once. A model that has more
            is lowered several times, with a part of them exposed each time.
        progress: Show a progress bar. By default, only on a terminal.

    Raises:
        InputError: An argument is wrong, or the reference can't run on the inputs.
        BackendError: The backend can't lower or run the candidate.
    """
    runner = backends.find(backend) if isinstance(backend, str) else backend
    if not callable(runner):
        raise InputError(f"backend must be a name or a callable, not {type(backend).__name__}")
    if not isinstance(memory_budget, int | float) or not memory_budget > 0:
        raise InputError(f"memory_budget must be a positive number of bytes, not {memory_budget!r}")
    limits = Limits(rtol, atol, min_sqnr, getattr(runner, "accumulates_in_float32", False))
    args, kwargs = inputs(reference, args, kwargs)
    quiet = None if progress is None else not progress
    with tqdm(desc="exporting", total=2, unit="lowering", leave=False, disable=quiet) as bar:
        ours = theirs = Model(_exported(reference, "reference", args, kwargs))
        ours.bind(args, kwargs)
        survey(ours)
        if candidate is not None:
            theirs = Model(_exported(candidate, "candidate", args, kwargs))
            theirs.bind(args, kwargs, cast=True)
        run = _Comparison(ours, theirs, runner, limits, memory_budget // _SHARE, bar)
        verdicts, notes = run.verdicts()
    name = (
        backend if isinstance(backend, str) else getattr(runner, "__name__", type(runner).__name__)
    )
    return report(ours, name, verdicts, run.reasons, notes)


class _Comparison:
    def __init__(
        self,
        reference: Model,
        candidate: Model,
        backend: backends.Backend,
        limits: Limits,
        budget: float,
        bar: "tqdm[Any]",
    ) -> None:
        self.reference, self.candidate, self.backend = reference, candidate, backend
        self.budget, self.bar = budget, bar
        #: Why a node of the reference has no value of its own to show.
        self.reasons = _expose.unexposable(reference)
        if candidate is reference:
            pairs = {n: n for n in reference.graph.nodes if n.op == "call_function"}
        else:
            pairs = align(reference, candidate, _expose.unexposable(candidate))
        self.outputs = [node for node in reference.outputs if node in pairs]
        #: The candidate's node for each node of the reference that will be exposed, in order.
        self.pairs = {
            node: pairs[node]
            for node in reference.graph.nodes
            if node in pairs
            and (_ops.is_tensor(node) or node in self.outputs)
            and (node not in self.reasons or node in reference.inputs)
        }
        self.random = [node for node in self.pairs if _ops.is_random(node)]
        self.judge = Judge(reference, limits, self._quantized())

    def verdicts(self) -> tuple[dict[Node, Verdict], list[str]]:
        self.bar.set_description("lowering as it is")
        untouched = self._run_untouched()
        self.bar.set_description("lowering with values exposed")
        verdicts, exposed = self._examine(list(self.pairs))
        if any(verdict.wrong for verdict in verdicts.values()):
            return verdicts, []
        wrong = self._wrong_outputs(untouched, exposed)
        if not wrong:
            return verdicts, []
        self.bar.set_description("searching for a fault that exposure hides")
        found = self._search() or wrong
        covered = {node for verdict in found.values() for node in verdict.nodes}
        note = (
            "Only the untouched lowering is wrong: exposing a value hides the fault."
            " The culprit is the smallest region that was found to show it."
        )
        return {n: v for n, v in verdicts.items() if n not in covered} | found, [note]

    def _run(self, nodes: Collection[Node]) -> dict[Node, Any]:
        """One lowering: the values of `nodes`, of the outputs and of what is random."""
        self.bar.total = max(self.bar.total, self.bar.n + 1)
        nodes = dict.fromkeys([*nodes, *self.random, *self.outputs])
        values = _expose.run(self.candidate, self.backend, [self.pairs[node] for node in nodes])
        self.bar.update()
        return {node: values[self.pairs[node]] for node in nodes}

    def _run_untouched(self) -> dict[Node, Any]:
        if self.random:  # The outputs mean nothing without the numbers that were drawn.
            return self._run([])
        as_is = Model(self.candidate.program, as_is=True)
        as_is.values = dict(
            zip(as_is.specs, map(self.candidate.values.get, self.candidate.specs), strict=True)
        )
        values = _expose.run(as_is, self.backend, [])
        self.bar.update()
        ends = zip(self.reference.outputs, as_is.outputs, strict=True)
        return {ours: values[theirs] for ours, theirs in ends if ours in self.pairs}

    def _examine(
        self, targets: list[Node], hidden: Collection[Node] = ()
    ) -> tuple[dict[Node, Verdict], dict[Node, Any]]:
        """Judge `targets`, with all but `hidden` exposed. Also give the last run's outputs."""
        verdicts: dict[Node, Verdict] = {}
        outputs: dict[Node, Any] = {}
        batches = list(self._batches(targets, self.pairs.keys() - hidden))
        self.bar.total = self.bar.n + len(batches)
        for index, (batch, exposed) in enumerate(batches):
            try:
                seen = self._run(exposed)
            except BackendError:
                if not self._drop_unexposable(exposed):
                    raise
                rest = [n for nodes, _ in batches[index:] for n in nodes if n in self.pairs]
                more, outputs = self._examine(rest, hidden)
                return verdicts | more, outputs
            found = self.judge(seen, batch)
            if self.candidate is not self.reference:
                found = self.judge.reconcile(seen, found, keep=self.outputs)
            verdicts |= found
            outputs = {node: seen[node] for node in self.outputs}
            del seen
        return verdicts, outputs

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
                self._run(part)
            except BackendError as error:
                return error
            return None

        pinned = {*self.outputs, *self.random}
        nodes, good = [node for node in nodes if node not in pinned], 0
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
            self.reasons[bad] = f"it can't be exposed: {error}"
        return dropped

    def _wrong_outputs(
        self, untouched: dict[Node, Any], exposed: dict[Node, Any]
    ) -> dict[Node, Verdict]:
        """The outputs that are wrong in the untouched lowering, when no exposed op is."""
        differ = [n for n in self.outputs if self.random or distance(untouched[n], exposed[n]) > 0]
        verdicts = self.judge(untouched, differ)
        if lossy := [node for node in differ if node in self.judge.quantized]:
            # Quantization noise builds up through a model, so the exposed run is the measure.
            for node, usual in self.judge(exposed, lossy).items():
                verdicts[node].wrong = verdicts[node].own_error > 2 * usual.own_error + 1e-3
        return {node: verdict for node, verdict in verdicts.items() if verdict.wrong}

    def _search(self) -> dict[Node, Verdict]:
        """Find the fewest values that must stay hidden for the fault to show."""
        pinned = {*self.outputs, *self.random}
        nodes = [node for node in self.pairs if node not in pinned]
        best: dict[Node, Verdict] = {}

        def shows(hidden: list[Node]) -> bool:
            nonlocal best
            inside = set(hidden)
            known = self.pairs.keys() - inside
            targets = [
                node
                for node in self.pairs
                if node in known and inside.intersection(region(self.reference, node, known)[0])
            ]
            wrong = {n: v for n, v in self._examine(targets, inside)[0].items() if v.wrong}
            best = wrong or best
            return bool(wrong)

        end = bisect.bisect(range(len(nodes)), False, key=lambda i: shows(nodes[: i + 1])) + 1
        if end > len(nodes):
            return {}
        start = bisect.bisect(range(1, end), False, key=lambda i: not shows(nodes[i:end]))
        hidden = nodes[start:end]
        for node in hidden[1:-1][:8]:  # Ops of other branches may lie between the two ends.
            if shows(fewer := [other for other in hidden if other is not node]):
                hidden = fewer
        return best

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


def _exported(
    model: object, role: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ExportedProgram:
    if isinstance(model, ExportedProgram):
        return model
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"{role} must be an ExportedProgram or a module, not {type(model).__name__}"
        )
    with blaming(f"the {role} can't be exported"):
        return torch.export.export(model, args, kwargs)
