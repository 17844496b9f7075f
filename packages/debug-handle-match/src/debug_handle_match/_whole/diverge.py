"""Find the first op at which a traced function parts from the function itself."""

import contextlib
import inspect
import linecache
from collections.abc import Iterator
from typing import Any

import torch

from .._hooks.dispatch import op_name, written
from .._hooks.programs import leaves
from .._judge.distance import finite, numbers
from .._report.findings import Row
from .._source import Place
from .locator import Locator, Origin
from .program import Program, Runner, eager
from .yardstick import Outcome

_Tape = dict[tuple[Any, ...], tuple[Origin, str]]


def culprit(program: Program, traced: Runner, outcome: Outcome, stage: str) -> Row:
    """Both runs use the same kernels, so the same op on the same values gives the same bits."""
    ours, theirs = _tape(program, eager), _tape(program, traced)
    new = [(entry, "eager does not") for key, entry in theirs.items() if key not in ours]
    lost = [(entry, "only eager does") for key, entry in ours.items() if key not in theirs]
    detail = outcome.describe()
    origin, op = Origin(None, _definition(program.function), phase=outcome.phase), "python"
    if new or lost:
        (origin, op), how = (new or lost)[0]
        detail = f"tracing changes what is computed: here is the first value that {how}; {detail}"
    # Where tracing took another branch, the line that eager took says as much.
    places = dict.fromkeys(origin.places + (lost[0][0][0].places if lost else ()))
    name = op.split(".")[-2] if "." in op else op
    errors = outcome.error, outcome.error
    return Row((name,), op, tuple(places), *errors, True, detail, origin.phase, stage)


def _tape(program: Program, runner: Runner) -> _Tape:
    tape: _Tape = {}

    def look(origin: Origin, op: Any, args: Any, result: Any) -> None:
        name = op_name(op)
        if getattr(op, "is_view", False) or "empty" in name or not origin.places:
            return
        for value in leaves([result, written(op, args, {})]):
            if isinstance(value, torch.Tensor) and not value.is_meta:
                tape.setdefault(_fingerprint(value), (origin, str(op)))

    @contextlib.contextmanager
    def watched(function: Any) -> Iterator[Any]:
        with runner(function) as run, Locator(program.modules, look):
            yield run

    with contextlib.suppress(Exception):
        program.run(watched)
    return tape


def _fingerprint(value: torch.Tensor) -> tuple[Any, ...]:
    flat = finite(numbers(value)).flatten().double()
    weights = torch.arange(len(flat), device=flat.device, dtype=flat.dtype).sin_().add_(2)
    return value.shape, value.dtype, flat.dot(weights).item()


def _definition(function: Any) -> tuple[Place, ...]:
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    if code is None:
        return ()
    file, line = code.co_filename, code.co_firstlineno
    return (Place(file, line, linecache.getline(file, line).strip()),)
