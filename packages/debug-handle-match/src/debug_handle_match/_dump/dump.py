"""`compare_dump`: judge the values that a device logged."""

import functools
import math
from collections.abc import Container, Mapping
from typing import Any

from torch.fx import Node

from .._errors import InputError, blaming
from .._graph import ops
from .._heap import settled
from .._judge.judge import Judge, Verdict
from .._judge.reconcile import reconcile
from .._judge.replay import survey
from .._judge.tolerance import Limits
from .._report.report import Report
from .._report.rows import report
from .._run.expose import unexposable
from .._run.writes import explain_first_values
from ..backends import ExecuTorch
from . import origin, rounding
from .etdump import File, read_runs
from .history import History
from .method import Method, Reading


@settled()
def compare_dump(
    etrecord: File,
    etdump: File,
    debug_buffer: File | None = None,
    *,
    args: tuple[Any, ...] | Mapping[str, Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    method: str = "forward",
    run: int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    check_origin: bool = True,
) -> Report:
    """Find the ops that went wrong in a run on a device.

    An ETRecord can hold pickles, so load only one that you trust.

    Args:
        etrecord: The ETRecord that was saved when the model was lowered.
        etdump, debug_buffer: What the device wrote. They may hold several methods and runs.
        args, kwargs: The run's inputs. By default, the record's representative or example inputs.
        method: The method that was run.
        run: Which of that method's runs to judge, as an index into a list. By default, the first
            that had these inputs.
        rtol, atol: As in `compare`.
        check_origin: Refuse a dump whose values look like those of other inputs or weights.
            Without it, they are reported as culprits.

    Raises:
        InputError: A file is missing or damaged, or the files don't belong together.
    """
    limits = Limits(rtol, atol)
    if isinstance(run, bool) or not isinstance(run, int | None):
        raise InputError(f"run must be an integer or None, not {run!r}")
    runs = read_runs(etdump, debug_buffer)
    ours = Method(etrecord, method)
    ours.bind(args, kwargs)
    reading, notes = History(ours, runs).choose(run)
    reference = ours.reference
    verdicts = reconcile(
        _judge(reading, limits, list(reading.seen)),
        functools.partial(_judge, reading, limits),
        keep=reference.outputs,
    )
    if any(verdict.wrong for verdict in verdicts.values()):  # Agreement shows them to be sound.
        with blaming(f"the weights in the ETRecord {etrecord} are damaged"):
            ours.record.verify_weights()
    if any(math.isnan(verdict.error) for verdict in verdicts.values()):
        survey(reference)  # It raises, with the reason why the reference can't run.
    origin.check_shapes(reading)
    is_first = reference.readers == ours.record.weights  # No earlier run has written a buffer.
    fix = ExecuTorch.drops_first_values
    is_explained = is_first and explain_first_values(reference, verdicts, fix)
    if check_origin and not is_explained:
        notes += origin.check_values(reading, verdicts)
    notes += rounding.notes(verdicts)
    strays = tuple(reading.strays)
    return report(reference, "the device", verdicts, unexposable(reference), notes, strays)


def _judge(
    reading: Reading, limits: Limits, targets: list[Node], hidden: Container[Node] = ()
) -> dict[Node, Verdict]:
    model, seen = reading.method.reference, reading.seen
    verdicts = Judge(model, limits, reading.declared)(seen, targets, hidden)
    if limits.rtol is None and limits.atol is None:
        shown = {n: x for n, x in seen.items() if ops.alike(x, n.meta.get("val"))}
        rounding.acquit(model, verdicts, {n: x for n, x in shown.items() if n not in hidden})
    for verdict in verdicts.values():
        lost = [node for node in verdict.reads if node in reading.method.unknown]
        if verdict.wrong and lost:
            verdict.wrong, verdict.share_wrong = False, 0.0
            verdict.skipped = f"the dump does not show what {lost[0].name} held before this run"
    return verdicts
