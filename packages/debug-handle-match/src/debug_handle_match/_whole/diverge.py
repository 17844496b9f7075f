"""Find the first op at which a traced function parts from the function itself."""

import contextlib
import inspect
import itertools
import linecache
import math
import traceback
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .._errors import summary
from .._hooks.dispatch import is_dense, op_name, written
from .._hooks.programs import leaves
from .._judge.distance import norm, numbers
from .._report.findings import Row
from .._source import Place, is_library
from .locator import EDGES, Locator, Origin
from .program import Program, Runner, eager
from .yardstick import Outcome


@dataclass(eq=False)
class _Value:
    """What one op computed."""

    origin: Origin
    op: str
    shape: torch.Size
    #: A sum that tells it from other values, and how far rounding can move that.
    mark: float
    slack: float
    #: Whether it tells anything of its inputs, unlike a mask or a tensor of zeros.
    is_telling: bool
    reads: list["_Value"]


def culprit(program: Program, traced: Runner, outcome: Outcome, stage: str) -> Row:
    """Both runs use eager's kernels, so they compute the same values until they part."""
    ours, theirs = _tape(program, eager), _tape(program, traced)
    new, lost = _first_alone(theirs, ours), _first_alone(ours, theirs)
    if not (new or lost):  # The value may go straight from the inputs to the results.
        new, lost = _first_alone(theirs, ours, lone=True), _first_alone(ours, theirs, lone=True)
    detail, errors = outcome.describe(), (outcome.error, outcome.error)
    if not (new or lost):
        places = _definition(program.function)
        return Row(("python",), "python", places, *errors, True, detail, outcome.phase, stage)
    found = sorted(filter(None, (new, lost)), key=lambda entry: entry[0])
    value = found[0][1]
    how = "only the traced code" if found[0] is new else "only eager"
    detail = f"tracing changes the program, and here is a first value that {how} computes; {detail}"
    # Where tracing took another branch, the line that the other side took says as much.
    places = tuple(dict.fromkeys(p for _, side in found for p in side.origin.places))
    outer = value.origin.outer.meta.get("call_name") if value.origin.outer else None
    names = dict.fromkeys(filter(None, (outer, value.op.split(".")[-2:][0])))
    return Row(tuple(names), value.op, places, *errors, True, detail, value.origin.phase, stage)


def _first_alone(
    tape: list[_Value], other: list[_Value], *, lone: bool = False
) -> tuple[int, _Value] | None:
    """The first value that `other` lacks, and how many shared ones come before it.

    Libraries take other paths while they are traced. One that leads back to a shared value is fine.
    A value that no other op makes or reads counts only with `lone`.
    """
    by_shape = defaultdict(list)
    for value in other:
        by_shape[value.shape].append(value)
    twins = {v: {o.op for o in by_shape[v.shape] if abs(v.mark - o.mark) <= v.slack} for v in tape}
    harmless = {value for value in tape if value.is_telling and value.op in twins[value]}
    for value in reversed(tape):
        if value in harmless:
            harmless.update(value.reads)
    used, count = {read for value in tape for read in value.reads}, 0
    for value in tape:
        count += bool(twins[value]) and value.is_telling
        if not (twins[value] or value in harmless) and (lone or value.reads or value in used):
            return count, value
    return None


def raised(program: Program, error: Exception) -> Row:
    """Dynamo keeps the user's stack on its errors. Other errors have it in their tracebacks."""
    stack = [*traceback.extract_tb(error.__traceback__)][::-1]
    own = itertools.takewhile(lambda frame: not frame.filename.endswith(EDGES), stack)
    frames = [*reversed(getattr(error, "real_stack", None) or ()), *own]
    lines = [
        Place(f.filename, f.lineno or 0, f.line or "") for f in frames if not is_library(f.filename)
    ]
    places, detail = (
        tuple(lines[:1]) or _definition(program.function),
        f"tracing raised {summary(error)}",
    )
    return Row(("python",), "python", places, math.inf, math.inf, True, detail, stage="dynamo")


def _tape(program: Program, runner: Runner) -> list[_Value]:
    tape: list[_Value] = []
    holders: WeakKeyDictionary[Any, _Value] = WeakKeyDictionary()

    def look(origin: Origin, op: Any, args: Any, result: Any) -> None:
        if getattr(op, "is_view", False) or "empty" in op_name(op) or not origin.places:
            return
        given = [] if op_name(op).endswith("_like") else filter(is_dense, leaves(args))
        reads = [holders[s] for x in given if (s := x.untyped_storage()) in holders]
        for value in filter(is_dense, leaves([result, written(op, args, {})])):
            # A NaN must not pass for the 0 that a mask puts in its place.
            flat = numbers(value).nan_to_num(math.pi, 0, 0).flatten().double()
            weights = torch.arange(len(flat), device=flat.device, dtype=flat.dtype).sin_().add_(2)
            eps = torch.finfo(value.dtype).eps if value.is_floating_point() else 0
            slack = min(256 * eps, 1e-2) * norm(flat)
            is_telling = bool(eps and flat.any() and (len(flat) == 1 or flat.diff().any()))
            mark = flat.dot(weights).item()
            tape.append(_Value(origin, str(op), value.shape, mark, slack, is_telling, reads))
            holders[value.untyped_storage()] = tape[-1]

    @contextlib.contextmanager
    def watched(function: Any) -> Iterator[Any]:
        with runner(function) as run, Locator(program.modules, look):
            yield run

    with contextlib.suppress(Exception):
        program.run(watched)
    return tape


def _definition(function: Any) -> tuple[Place, ...]:
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    if code is None:
        return ()
    file, line = code.co_filename, code.co_firstlineno
    return (Place(file, line, linecache.getline(file, line).strip()),)
