"""Refuse a dump that does not belong with its record, which would give a report of false faults.

Neither file identifies the other, so this goes by what they hold.
"""

import math
from collections.abc import Mapping

import torch
from torch.export.graph_signature import InputKind
from torch.fx import Node

from .._errors import InputError
from .._judge.judge import Verdict
from .events import Events
from .method import Reading, same

_OVERRIDE = "To see that as a fault instead, pass check_origin=False or --no-check-origin"
_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER)


def difference(events: Events) -> str | None:
    """How the run's instructions or outputs differ from the method's, if they do."""
    record, run = events.record, events.run
    branches = any(node.op == "get_attr" for node in events.edge.graph.nodes)
    named = [i for i in run.calls if i in record.handles and i not in record.output_counts]
    unlike = events.schedule.unknown
    # A pass may have changed an op after the record was made, but hardly most of them.
    if branches or len(unlike) <= len(named) / 2:
        unlike = set()
    for instruction, name in run.calls.items():
        is_delegate = instruction in record.output_counts
        if (name == "DELEGATE_CALL") != is_delegate or instruction in unlike:
            return f"its instruction {instruction} is {name}"
    for instruction in record.handles if run.calls and run.finished and not branches else ():
        if instruction not in run.ran:
            return f"it never ran instruction {instruction}"
    if events.outputs() is None:
        kinds = (list(x.shape) if torch.is_tensor(x) else x for x in run.outputs)
        return f"it returns {', '.join(map(str, kinds))}"
    return None


def check_shapes(reading: Reading) -> None:
    model = reading.method.reference
    if not reading.seen:
        raise InputError("the ETDump has no value that is known to be the result of an op")
    for node in model.outputs:
        value, like = reading.seen.get(node), model.layouts.get(node)
        if like is not None and isinstance(value, torch.Tensor) and value.shape != like.shape:
            raise InputError(
                f"the ETDump is from other inputs: its output {node.name} has the shape"
                f" {list(value.shape)}, and these give {list(like.shape)}"
            )


def check_values(reading: Reading, verdicts: Mapping[Node, Verdict]) -> list[str]:
    """Raise if the values are those of other inputs or weights. Returns notes on what may be."""
    model = reading.method.reference

    def readers(sources: set[Node]) -> list[Verdict]:
        return [verdict for verdict in verdicts.values() if sources.intersection(verdict.reads)]

    def refuse(reason: str) -> None:
        if reading.contradicts_itself:
            reason = "the debug buffer is not this ETDump's: its two copies of an output differ"
        raise InputError(f"{reason}. {_OVERRIDE}")

    given = "Give the inputs and the debug buffer of that run"
    for node, logged in reading.logged_inputs().items():
        if not any(same(model.values[node], value) for value in logged):
            refuse(f"the ETDump is from other inputs: a delegate got another {node.name}. {given}")
    fixed = {n for n, spec in model.specs.items() if spec.kind in _WEIGHTS}
    fixed -= set(reading.method.buffers.values())
    weights = readers(fixed)
    unsure = set(model.inputs) - reading.logged_inputs().keys()
    # An op that reads an input too may be off because of that input.
    others = [verdict for verdict in weights if _far_off(verdict)]
    if len(others) > max(len(weights) / 2, 1) and any(unsure.isdisjoint(v.reads) for v in others):
        refuse(
            "most ops that read a weight are far off. Either they share a fault, or the ETDump is"
            " from another model, or one with other weights"
        )
    notes = []
    for node in model.inputs:
        first = readers({node}) if node in unsure else []
        if first and all(verdict.wrong for verdict in first):
            if any(map(_far_off, first)):
                refuse(
                    f"every op that reads {node.name} is off. Either they are at fault, or the"
                    f" ETDump is from other inputs. {given}"
                )
            notes.append(f"Check that the run had this {node.name}: another would look the same.")
    if weights and len(others) == len(weights):
        notes.append("Check that the device has the record's weights: others would look the same.")
    return notes


def _far_off(verdict: Verdict) -> bool:
    """Other data changes most elements, by a lot, and makes no NaN."""
    return verdict.share_wrong > 0.5 and 0.05 < verdict.own_error < math.inf
