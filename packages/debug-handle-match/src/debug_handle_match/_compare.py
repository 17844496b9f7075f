"""`compare`: lower a model with its values exposed, and judge each of them."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from tqdm.auto import tqdm

from . import backends
from ._errors import BackendError, InputError, blaming
from ._graph import ops
from ._graph.model import Model, inputs
from ._heap import settled
from ._hooks.programs import map_tensors
from ._judge.judge import Verdict
from ._judge.replay import survey
from ._judge.tolerance import Limits
from ._report.report import Report
from ._report.rows import report
from ._run.branches import taken_branch
from ._run.exported import Exported
from ._run.hooked import Hooked, has_quantized_layers
from ._run.probe import Probe
from ._run.search import hidden_fault

BUDGET = 4 << 30
_HIDDEN = (
    "Only the untouched lowering is wrong: exposing a value hides the fault."
    " The culprit is the smallest region that was found to show it."
)
_HOOKED = "The candidate can't be exported, so a row runs from one of its submodules to the next."


@settled()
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
        ours = Model(_exported(reference, "reference", args, kwargs))
        ours.bind(args, kwargs)
        survey(ours)
        theirs = _candidate(ours, candidate, runner, args, kwargs)
        probe = Probe(ours, theirs, limits, memory_budget, bar)
        bar.set_description("lowering with values exposed")
        verdicts = probe.examine_all()
        bar.set_description("lowering untouched")
        is_clean = not any(verdict.wrong for verdict in verdicts.values())
        if is_clean and (hidden := hidden_fault(probe, verdicts)):
            covered = {node for verdict in hidden.values() for node in verdict.nodes}
            verdicts = {n: v for n, v in verdicts.items() if n not in covered} | hidden
            probe.notes.insert(0, _HIDDEN)
    if isinstance(theirs, Hooked):
        probe.notes.append(_HOOKED)
    else:
        options = {"rtol": rtol, "atol": atol, "min_sqnr": min_sqnr, "memory_budget": memory_budget}
        _look_inside_branches(theirs, verdicts, options)
    name = getattr(runner, "__name__", type(runner).__name__)
    name = backend if isinstance(backend, str) else name
    return report(ours, name, verdicts, probe.reasons, probe.notes)


def _candidate(
    reference: Model, given: Any, backend: backends.Backend, args: Any, kwargs: Any
) -> Exported | Hooked:
    if given is None:
        return Exported(reference, reference, backend)
    if has_quantized_layers(given):
        if not isinstance(backend, backends.Eager):
            raise InputError(
                "the candidate has quantized layers of torch.ao, which can't be exported and run"
                ' only on PyTorch\'s own kernels. Pass backend="eager"'
            )
        return Hooked(reference, given, args, kwargs)
    model = Model(_exported(given, "candidate", *_converted(given, reference, (args, kwargs))))
    model.bind(args, kwargs, cast=True)
    return Exported(reference, model, backend)


def _look_inside_branches(
    candidate: Exported, verdicts: Mapping[Node, Verdict], options: dict[str, Any]
) -> None:
    for node, verdict in verdicts.items():
        ours, theirs = ops.producer(node), ops.producer(candidate.pairs[node])
        if verdict.wrong and ops.name(ours) == ops.name(theirs) == "cond":
            # A branch that can't stand alone leaves the blame with the `cond`.
            with contextlib.suppress(InputError, BackendError):
                branch = taken_branch(candidate.reference, ours, candidate.model, theirs)
                inner = compare(*branch, candidate.backend, progress=False, **options)
                verdict.inside = next(iter(inner.culprits), None)


def _converted(model: object, reference: Model, given: Any) -> Any:
    """The inputs for a module that is the reference in another precision, as after `.half()`."""
    if not isinstance(model, torch.nn.Module):
        return given
    ours, theirs = (
        {weight.dtype for weight in module.parameters() if weight.is_floating_point()}
        for module in (reference.program, model)
    )
    if len(theirs) != 1 or not ours or theirs <= ours:
        return given
    return map_tensors(lambda x: x.to(*theirs) if x.dtype in ours else x, given)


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
