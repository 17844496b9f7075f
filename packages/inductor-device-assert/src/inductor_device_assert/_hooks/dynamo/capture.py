"""Add a check to the graph, with what is needed to raise eager's error when it fails."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._capture.outline import StandIns
from ..._report.site import builtin_base
from ..ops import ASSUMES, STATEMENT, evidence
from .arm import Arm
from .catching import handlers, may_catch
from .explain import explanations
from .scalars import call, truth
from .speculation import flow_of, is_exporting
from .variables import Unsupported, Variables


def assumptions(tx: Any, own: bool = False) -> list[tuple[Any, bool]]:
    """The conditions, each with its truth value, under which eager would get to this point."""
    mine = vars(tx).setdefault("assumptions", [])
    return mine if own or tx.parent is None else assumptions(tx.parent) + mine


def assumed(tx: Any, condition: Any) -> Any:
    """The condition, made true wherever eager would not have tested it. None is false."""
    for other, value in assumptions(tx):
        skipped = truth(tx, other, not value)
        condition = skipped if condition is None else call(tx, torch.logical_or, condition, skipped)
    return condition


def add_check(tx: Any, holds: Callable[[], Any] | None, positions: Sequence[int]) -> bool:
    """Check `holds()`, in place of the raising arm. Returns False if that would change meaning."""
    flow, exporting = flow_of(tx), is_exporting(tx)
    start = flow.instructions[positions[0]]
    around = handlers(flow, start)
    if any(handlers(flow, flow.instructions[at]) != around for at in positions):
        return False
    arm = Arm(tx.f_code, flow, positions)
    stands_alone = not exporting and _is_out_of_reach(tx)
    try:
        variables = Variables(tx, arm, guard=stands_alone)
    except Unsupported:
        variables = None
    outline = arm.outline(variables, tx.f_globals, StandIns(trust_numbers=exporting))
    if not (outline.exact or exporting) and (variables is None or stands_alone):
        return False
    if may_catch(tx, start, outline.type):
        return False

    condition = assumed(tx, holds and holds()).as_proxy()
    site: dict[str, Any] = {"args": outline.args, "kind": builtin_base(outline.type)}
    if variables and not (outline.exact or exporting):
        site["arm"] = explanations(tx.output).add(arm, variables)
        if variables.computed:
            site["replays"] = True
            operands = (site["arm"], condition, *variables.computed)
            tx.output.create_proxy("call_function", evidence, operands, {})
    meta = tx.output.create_proxy(
        "call_function", torch._assert_async, (condition, outline.message), {}
    ).node.meta
    meta[ASSUMES] = True
    if not exporting:
        meta[STATEMENT] = site
    if tx.f_code.co_filename == "<string>":  # Dynamo leaves `exec` and `python -c` out.
        frame = f'  File "<string>", line {tx.lineno}, in {tx.f_code.co_name}\n'
        meta["stack_trace"] = (meta.get("stack_trace") or "") + frame
    return True


def _is_out_of_reach(tx: Any) -> bool:
    """Whether the check may run apart from this call: in backward, reused, or loaded from disk."""
    tracer = tx.output.current_tracer
    while tracer.parent is not None:
        name = str(getattr(tracer.source_target, "__name__", tracer.source_target))
        if any(word in name for word in ("autograd", "hook", "invoke_subgraph")):
            return True
        tracer = tracer.parent
    return tx.output.package is not None
