"""Refuse a dump that does not belong with its record, which would give a report of false faults.

Neither file identifies the other, so this goes by what they hold.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.fx import Node

from .._errors import InputError
from .._graph.model import Model
from .._judge.distance import finite, numbers
from .._judge.judge import Verdict
from .._judge.replay import replay
from .events import Events

_OVERRIDE = "To see that as a fault instead, pass check_origin=False or --no-check-origin"


def check_instructions(events: Events) -> None:
    if difference := _first_difference(events):
        raise InputError(f"the ETDump is from another model than the ETRecord: {difference}")


def _first_difference(events: Events) -> str | None:
    record, calls = events.record, events.run.calls
    branches = any(node.op == "get_attr" for node in events.edge.graph.nodes)
    named = [i for i in calls if i in record.handles and i not in record.output_counts]
    unlike = [i for i in named if not events.agrees(i)]
    # A pass may have changed an op after the record was made, but hardly most of them.
    if branches or len(unlike) <= len(named) / 2:
        unlike = []
    for instruction, name in calls.items():
        is_delegate = instruction in record.output_counts
        if (name == "DELEGATE_CALL") != is_delegate or instruction in unlike:
            return f"its instruction {instruction} is {name}"
    for instruction in record.handles if calls and not branches else ():
        if instruction not in events.run.ran:
            return f"it never ran instruction {instruction}"
    if 0 < len(events.run.outputs) < len(events.edge.outputs):
        return f"it has {len(events.run.outputs)} outputs"
    return None


def check_shapes(model: Model, seen: Mapping[Node, Any]) -> None:
    if not seen:
        raise InputError("the ETDump is from another model: none of its values is an op's result")
    for node in model.outputs:
        value, like = seen.get(node), model.layouts.get(node)
        if like is not None and isinstance(value, torch.Tensor) and value.shape != like.shape:
            raise InputError(
                f"the ETDump is from another model or from other inputs: its output {node.name} has"
                f" the shape {list(value.shape)}, and the record's has {list(like.shape)}"
            )


def check_values(
    model: Model, events: Events, seen: Mapping[Node, Any], verdicts: Mapping[Node, Verdict]
) -> None:
    def readers(sources: set[Node]) -> list[Verdict]:
        return [verdict for verdict in verdicts.values() if sources.intersection(verdict.reads)]

    weights = readers({n for n, spec in model.specs.items() if spec.kind == InputKind.PARAMETER})
    if sum(map(_far_off, weights)) > max(len(weights) / 2, 1):
        raise InputError(
            "the ETDump is from another model, or one with other weights: most ops that read a"
            f" weight are far off. {_OVERRIDE}"
        )
    for ours, theirs in zip(model.inputs, events.edge.inputs, strict=True):
        value = model.values[ours]
        if not isinstance(value, torch.Tensor) or ours in model.memory.overwritten:
            continue
        if (logged := events.delegate_inputs(theirs)) is not None:
            if not any(_same(value, other) for other in logged):
                raise InputError(
                    f"the ETDump is from other inputs: a delegate got another {ours.name}."
                    " Give the inputs and the debug buffer of that run"
                )
        elif (first := readers({ours})) and all(map(_far_off, first)):
            raise InputError(
                f"the ETDump is from other inputs: every op that reads {ours.name} is far off."
                f" Give the inputs and the debug buffer of that run. {_OVERRIDE}"
            )
    if all(map(_far_off, verdicts.values())) and not any(
        _related(seen[node], ours) for node, ours, _ in replay(model, verdicts, {})
    ):
        raise InputError(
            f"the ETDump is from another model: no value is related to the record's. {_OVERRIDE}"
        )


def _far_off(verdict: Verdict) -> bool:
    """Other data changes most elements, by a lot, and makes no NaN."""
    return verdict.share_wrong > 0.5 and 0.05 < verdict.own_error < math.inf


def _same(value: torch.Tensor, other: Any) -> bool:
    alike = torch.is_tensor(other) and other.dtype == value.dtype and other.shape == value.shape
    return alike and torch.allclose(value, other, rtol=0, atol=0, equal_nan=True)


def _related(theirs: Any, ours: Any) -> bool:
    a, b = (finite(numbers(value)).flatten().double() for value in (theirs, ours))
    return abs(torch.cosine_similarity(a, b, dim=0).item()) > 0.5
