"""Tell which of a function's graphs end in a break, and get to see the function's result."""

from __future__ import annotations

import functools
from types import FunctionType
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import VariableTracker

from .._capture.scalars import example
from .._install.patches import Function
from .held_error import whole


def optimize(original: Function, context: Any, function: object) -> Any:
    compiled = original(context, function)
    backend = eval_frame.innermost_backend(context.callback) if context.callback else None
    is_ours = getattr(backend, "compiler_name", None) == "inductor_checked"
    # For a module or a class, Dynamo comes back here with its methods.
    if not is_ours or context.fullgraph or not isinstance(compiled, FunctionType):
        return compiled
    call: Any = functools.wraps(compiled)(whole(compiled))
    call._torchdynamo_wrapper_id = id(call)
    eval_frame.skip_code(call.__code__)
    return call


def ends_in_break(gm: torch.fx.GraphModule) -> bool:
    return getattr(getattr(gm, "compile_subgraph_reason", None), "graph_break", False)


def is_partial(gm: torch.fx.GraphModule) -> bool:
    """Whether the graph's outputs go on to more of the same function, and nowhere else."""
    if (reason := getattr(gm, "compile_subgraph_reason", None)) is None:
        return False
    tx = InstructionTranslator.current_tx()
    if not (reason.graph_break or tx.f_code.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX)):
        return False
    return not _stores_floats(tx.output)


def _stores_floats(output: OutputGraph) -> bool:
    """Whether the graph computes floats that go into an object from before the call."""
    effects = output.side_effects
    stored: list[Any] = []
    for changed in effects._get_modified_vars():
        if changed.source is not None:
            attributes = effects.store_attr_mutations.get(changed, {})
            VariableTracker.visit(stored.append, [changed, attributes])
    inputs = [node.meta.get("example_value") for node in output.graph.find_nodes(op="placeholder")]
    # Autograd has the graph return such an input's new value, and writes it afterwards.
    if any(torch.is_tensor(x) and x.requires_grad and x._version for x in inputs):
        return True
    known = set(map(id, inputs))
    tensors = (example(x) for x in stored if x.is_realized() and x.is_tensor() and not x.source)
    return any(tensor.is_floating_point() and id(tensor) not in known for tensor in tensors)
