"""Lower and run a program with ExecuTorch."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.dialects._ops import ops
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.runtime import Runtime
from torch._export import utils as export_utils
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

__all__ = ["XnnpackPartitioner", "keep_copies_apart", "run", "warm_up"]

_CLONE = ops.edge.dim_order_ops._clone_dim_order.default


@contextmanager
def _listing_ops_once() -> Iterator[None]:
    """torch loads all its composite ops again for each namespace: 225 times in one lowering."""
    original = export_utils._materialize_cpp_cia_ops
    export_utils._materialize_cpp_cia_ops = functools.cache(original)
    try:
        yield
    finally:
        export_utils._materialize_cpp_cia_ops = original


@_listing_ops_once()
def run(program: ExportedProgram, inputs: list[Any], settings: dict[str, Any]) -> Sequence[Any]:
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    signature = program.graph_signature
    count = len(signature.user_outputs)
    specs = [spec for spec in signature.input_specs if spec.target is None]
    inputs = [_laid_out(x, placeholders[s.arg.name]) for x, s in zip(inputs, specs, strict=True)]
    try:
        edge = to_edge_transform_and_lower(program, **settings)
    except ValueError as error:
        if "Cannot view a tensor" not in str(error):
            raise
        _keep_attention_strides(program)
        edge = to_edge_transform_and_lower(program, **settings)
    # Otherwise a buffer that the model writes to starts out as whatever was in memory.
    written = list(edge.exported_program().graph_signature.buffers_to_mutate.values())
    names = edge.exported_program().graph_signature.inputs_to_buffers
    patterns = [name for name, buffer in names.items() if buffer in written]
    passes = [InitializedMutableBufferPass(patterns)] if patterns else []
    lowered = edge.to_executorch(ExecutorchBackendConfig(passes=passes))
    loaded = Runtime.get().load_program(lowered.buffer)
    results = loaded.load_method("forward").execute(inputs)
    return results[len(results) - count :]  # Inputs that were written to come first.


@functools.cache
@_listing_ops_once()
def warm_up() -> None:
    """Do once what the first lowering in a process does, or else every forked child would."""
    with torch.random.fork_rng(devices=[]):
        program = torch.export.export(torch.nn.Linear(2, 2), (torch.ones(1, 2),))
    to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()


def _keep_attention_strides(program: ExportedProgram) -> None:
    """torch decomposes attention into ops whose result has other strides than were traced.

    With a batch of two or more, a later view then fails, as in GPT-2. A copy restores the strides.
    """
    graph, aten = program.graph, torch.ops.aten
    for node in graph.find_nodes(
        op="call_function", target=aten.scaled_dot_product_attention.default
    ):
        order, last = node.meta["val"].dim_order(), node
        readers = [user for user in node.users if user.op != "output"]
        for op, args, kwargs in (
            (aten.permute.default, (list(order),), {}),
            (aten.clone.default, (), {"memory_format": torch.contiguous_format}),
            (aten.permute.default, ([order.index(dim) for dim in range(len(order))],), {}),
        ):
            meta = last.meta | {"val": op(last.meta["val"], *args, **kwargs)}
            with graph.inserting_after(last):
                last = graph.call_function(op, (last, *args), kwargs)
            last.meta = meta
        for reader in readers:
            reader.replace_input_with(node, last)
    program.graph_module.recompile()


def keep_copies_apart(module: GraphModule) -> PassResult:
    """XNNPACK drops a clone, and then refuses to return it beside its source.

    Another op that copies stays outside the delegate, where nothing drops it.
    """
    sources: dict[Any, Any] = {}
    for node in module.graph.nodes:
        if (
            node.target == _CLONE
            and len({n.meta["val"].dim_order() for n in (node, node.args[0])}) == 1
        ):
            sources[node] = sources.get(node.args[0], node.args[0])
    outputs = set(module.graph.output_node().all_input_nodes)
    returned = Counter(sources.get(node, node) for node in outputs)
    clashing = [node for node, source in sources.items() if returned[source] > (node in outputs)]
    for node in clashing:
        node.target, node.kwargs = ops.edge.aten.alias_copy.default, {}
    module.recompile()
    return PassResult(module, bool(clashing))


def _laid_out(value: Any, placeholder: Node) -> Any:
    """The runtime takes only tensors that are contiguous or channels-last."""
    if not isinstance(value, torch.Tensor):
        return value
    traced = placeholder.meta["val"]
    if traced.dim_order() == (0, 2, 3, 1):
        return value.contiguous(memory_format=torch.channels_last)
    placeholder.meta["val"] = traced.contiguous()
    return value.contiguous()
