"""`compare_dump`: judge the values that a device logged."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

from torch.fx import Node

from .._errors import blaming, needing
from .._graph import ops
from .._graph.align import align
from .._graph.model import Model, inputs
from .._heap import settled
from .._hooks.programs import nest
from .._judge.judge import Judge
from .._judge.reconcile import reconcile
from .._judge.replay import replay, survey
from .._judge.tolerance import Limits
from .._match import Sketch, sketch
from .._report.report import Report
from .._report.rows import report
from .._run.expose import unexposable
from . import origin
from .etdump import File, read_run
from .events import Events


@settled()
def compare_dump(
    etrecord: File,
    etdump: File,
    debug_buffer: File | None = None,
    *,
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    method: str = "forward",
    rtol: float | None = None,
    atol: float | None = None,
    check_origin: bool = True,
) -> Report:
    """Find the ops that went wrong in a run on a device.

    An ETRecord can hold pickles, so load only one that you trust.

    Args:
        etrecord: The ETRecord that was saved when the model was lowered.
        etdump, debug_buffer: What the run wrote. The first run in them is judged.
        args, kwargs: The run's inputs. By default, the record's representative or example inputs.
        method: The method that was run.
        rtol, atol: As in `compare`.
        check_origin: Refuse a dump whose values look like those of other inputs or weights.
            Without it, they are reported as culprits.

    Raises:
        InputError: A file is missing or damaged, or the files don't belong together.
    """
    limits = Limits(rtol, atol)
    run = read_run(etdump, debug_buffer)
    with needing("executorch"):
        from .._hooks import etrecord as reader
    with blaming(f"the ETRecord {etrecord} can't be read"):
        record = reader.read(etrecord, method)
    reference = edge = Model(record.reference)
    reference.readers = record.weights
    if args is None and kwargs is None and record.inputs is not None:
        with blaming("the record's representative inputs don't fit its program"):
            args, kwargs = nest(record.reference, record.inputs)
    reference.bind(*inputs(record.reference, args, kwargs))
    if record.edge is record.reference:
        ours = {node: node for node in edge.graph.nodes}
    else:
        edge = Model(record.edge)
        ours = {theirs: node for node, theirs in align(reference, edge).items()}
    events = Events(record, edge, run)
    origin.check_instructions(events)

    def sketches(nodes: Collection[Node]) -> dict[Node, Sketch]:
        theirs = {ours[node]: node for node in nodes if node in ours}
        return {theirs[node]: sketch(value) for node, value, _ in replay(reference, theirs, {})}

    values, strays = events.values(sketches)
    seen = {ours[node]: value for node, value in values.items() if node in ours}
    declared = {ours[n]: n.meta["val"].dtype for n in values if n in ours and ops.is_tensor(n)}
    judge = Judge(reference, limits, declared)
    verdicts = reconcile(judge(seen, seen), functools.partial(judge, seen), keep=reference.outputs)
    if any(verdict.wrong for verdict in verdicts.values()):  # Agreement shows them to be sound.
        with blaming(f"the weights in the ETRecord {etrecord} are damaged"):
            record.verify_weights()
    if any(math.isnan(verdict.error) for verdict in verdicts.values()):
        survey(reference)  # It raises, with the reason why the reference can't run.
    origin.check_shapes(reference, seen)
    if check_origin:
        origin.check_values(reference, events, seen, verdicts)
    return report(reference, "the device", verdicts, unexposable(reference), [], tuple(strays))
