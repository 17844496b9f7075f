"""Compare the gradients of a candidate with the reference's, on PyTorch's own kernels."""

from typing import Any

import torch
from torch.export import ExportedProgram
from tqdm.auto import tqdm

from .._child import Children
from .._compiled import joint
from .._compiled.capture import Names
from .._graph.model import Model
from .._hooks.dispatch import Watcher
from .._hooks.programs import leaves, map_tensors
from .._judge.tolerance import Limits
from .._report.findings import Row
from .._whole.program import Program, tangent
from .._whole.state import copies, walk
from .exported import Exported
from .probe import Probe


def rows(
    reference: Any,
    candidate: Any,
    inputs: tuple[Any, Any],
    limits: Limits,
    budget: float,
    bar: "tqdm[Any]",
) -> list[Row]:
    """The modules are traced as they are, since export drops an `autograd.Function`'s backward.

    A rewrite may change what a weight means, so only weights that are the same on both sides count.
    """
    sides = [
        as_function(side) for side in (reference, reference if candidate is None else candidate)
    ]
    ours, theirs = (_weights(side) for side in sides)
    shared = [n for n, x in ours.items() if n in theirs and _is_same(x, theirs[n])]
    model = _traced(sides[0], [ours[name] for name in shared], inputs[0])
    other = model
    if candidate is not None:
        other = _traced(sides[1], [theirs[name] for name in shared], inputs[1])
    exported = Exported(model, other, _run, Children(enabled=False))
    verdicts = Probe(model, exported, limits, budget, bar).examine_all()
    return [row for row, _ in joint.rows(model, verdicts, Names()) if row.phase == "backward"]


def as_function(model: Any) -> Any:
    return model.module(check_guards=False) if isinstance(model, ExportedProgram) else model


def _run(program: ExportedProgram, inputs: list[Any]) -> Any:
    with Watcher():  # It keeps the heap small.
        return program.graph_module(*inputs)


def _weights(function: Any) -> dict[str, torch.Tensor]:
    found = walk({"": function})
    return {name: x for name, x in found if torch.is_tensor(x) and x.requires_grad and x.is_leaf}


def _is_same(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return ours.to(theirs).equal(theirs)


def _traced(function: Any, weights: list[torch.Tensor], inputs: Any) -> Model:
    args, kwargs = fresh = copies(inputs)
    program = Program(function, [fresh], backward=True)

    def run() -> Any:
        with torch.enable_grad():  # A leaf can't be written in place.
            given = map_tensors(lambda x: x.clone() if x.requires_grad else x, (args, kwargs))
            return function(*given[0], **given[1])

    with program.restored():
        ends = {i: y for i, y in enumerate(leaves(run())) if torch.is_tensor(y) and y.requires_grad}
        tangents = {index: tangent(output, index) for index, output in ends.items()}
    del ends
    with program.restored():
        tensors = [x for x in leaves(fresh) if torch.is_tensor(x)]
        return joint.trace(run, [*tensors, *weights], tangents, program.modules)
