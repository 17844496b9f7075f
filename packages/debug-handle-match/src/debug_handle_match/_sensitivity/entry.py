"""`sensitivity`: check its arguments, and get the two graphs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from .. import _files
from .._errors import InputError, blaming
from .._graph import ops
from .._graph.export import exported
from .._graph.model import Model, inputs
from .._hooks.programs import flat_inputs, map_tensors, nest_outputs
from .._run.hooked import has_quantized_layers
from .analysis import Analysis
from .plan import Plan
from .sources import Quantized, is_packed


@torch.inference_mode(False)
def sensitivity(
    reference: ExportedProgram | torch.nn.Module,
    quantized: ExportedProgram | torch.nn.Module,
    batches: Iterable[Any],
    metric: Callable[[Any, Any], Any] | None = None,
    *,
    targets: Iterable[Any] | None = None,
    higher_is_better: bool | None = None,
) -> Plan:
    """Rank the layers of a quantized model by what each costs its output.

    Args:
        reference: The float model. For pt2e, the program that was quantized, as the result names
            its nodes.
        quantized: The result of `convert_pt2e`, or a module after torchao's `quantize_`.
        batches: Each is a tensor, a tuple of arguments or a dict of keywords.
        metric: `metric(output, expected)` gives a number for one batch. By default, the SQNR.
        targets: The `expected` of each batch, such as its labels. By default, the float output.
        higher_is_better: Of the metric. By default, it is seen from what shuffled outputs score.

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
    calls = map_tensors(lambda x: x.clone() if x.is_inference() else x, calls)
    with blaming("targets must be a list"):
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

    if any(map(ops.is_quantized, ours.graph.nodes)) or any(map(is_packed, ours.values.values())):
        raise InputError("the reference is quantized. The float model comes first")
    with blaming("the two models can't be compared layer by layer"):
        measure = score if metric else None
        return Analysis(ours, Quantized(theirs), flat, measure, higher_is_better).plan()


def _is_aten(model: object) -> bool:
    if not isinstance(model, GraphModule):
        return False
    calls = (n for n in model.graph.find_nodes(op="call_module", sort=False) if n.users)
    return not any(calls) and any("val" in node.meta for node in model.graph.nodes)
