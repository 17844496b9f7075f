"""`sensitivity`: check its arguments, and get the two graphs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from .. import _files
from .._errors import InputError, blaming
from .._graph.export import exported
from .._graph.model import Model, inputs
from .._hooks.programs import flat_inputs, nest_outputs
from .._run.hooked import has_quantized_layers
from .analysis import Analysis
from .plan import Plan
from .sources import Quantized


def sensitivity(
    reference: ExportedProgram | torch.nn.Module,
    quantized: ExportedProgram | torch.nn.Module,
    batches: Iterable[Any],
    metric: Callable[[Any, Any], Any] | None = None,
    *,
    targets: Iterable[Any] | None = None,
) -> Plan:
    """Rank the layers of a quantized model by what each costs its output.

    Args:
        reference: The float model. For pt2e, the program that was quantized, as the result names
            its nodes.
        quantized: The result of `convert_pt2e`, or a module after torchao's `quantize_`.
        batches: Each is a tensor, a tuple of arguments or a dict of keywords.
        metric: `metric(output, expected)` gives a number for one batch. A larger one may be better
            or worse. By default, the SQNR of the outputs.
        targets: The `expected` of each batch, such as its labels. By default, the float output.

    Raises:
        InputError: An argument is wrong, or the two are not the same model.
    """
    reference, quantized = _files.model(reference), _files.model(quantized)
    for role, model in (("reference", reference), ("quantized model", quantized)):
        if not isinstance(model, ExportedProgram | torch.nn.Module):
            kind = type(model).__name__
            raise InputError(f"the {role} must be a module or an ExportedProgram, not {kind}")
    if has_quantized_layers(quantized):
        raise InputError(
            "the quantized layers of torch.ao can't be switched one by one. Quantize with pt2e or"
            ' torchao\'s quantize_, or use compare(..., backend="eager")'
        )
    if not (metric is None or callable(metric)):
        raise InputError(f"metric must be a function of two outputs, not {type(metric).__name__}")
    if (
        torch.is_tensor(batches)
        or isinstance(batches, Mapping | str)
        or not isinstance(batches, Iterable)
    ):
        raise InputError("batches must be a list of batches. For one, pass [batch]")
    if not (calls := [inputs(reference, batch, {}) for batch in batches]):
        raise InputError("there are no batches")
    labels = None if targets is None else list(targets)
    if labels is not None and (metric is None or len(labels) != len(calls)):
        raise InputError(f"targets need a metric, and one entry for each of {len(calls)} batches")

    ours = Model(exported(reference, "reference", calls))
    flat = []
    for call in calls:
        ours.bind(*call)
        flat.append([ours.values[node] for node in ours.inputs])
    theirs: Any = quantized
    if not _is_aten(quantized):
        theirs = Model(exported(quantized, "quantized model", calls))
        theirs.bind(*calls[0], cast=True)
        with blaming("the batches don't fit the quantized model"):
            flat_inputs(theirs.program, *calls[-1])

    def score(number: int, got: Sequence[Any], want: Sequence[Any]) -> float:
        expected = nest_outputs(ours.program, want) if labels is None else labels[number]
        with blaming("the metric fails"):
            return float(metric(nest_outputs(ours.program, got), expected))  # type: ignore[misc]

    return Analysis(ours, Quantized(theirs), flat, score if metric else None).plan()


def _is_aten(model: object) -> bool:
    if not isinstance(model, GraphModule):
        return False
    calls = (n for n in model.graph.find_nodes(op="call_module", sort=False) if n.users)
    return not any(calls) and any("val" in node.meta for node in model.graph.nodes)
