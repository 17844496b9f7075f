"""Lower and run a program with ExecuTorch."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.dialects._ops import ops
from executorch.runtime import Runtime
from flatbuffers.number_types import Int16Flags, Uint8Flags
from torch._export import utils as export_utils
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from .._dump.etdump import Table
from .._errors import InputError, blaming
from .._files import mapped
from .programs import Noted

__all__ = ["XnnpackPartitioner", "coarsest", "keep_copies_apart", "run", "run_file", "warm_up"]

WRITTEN_INPUTS_COME_FIRST = True
_HALF = 5
"""In ExecuTorch's `ScalarType`."""
_KEPT_APART = "kept_apart"
_XNN_PLAIN, _XNN_QUANTIZED, _XNN_HALF = 1, 2, 2
"""In `XValueUnion` and `XNNDatatype` of XNNPACK's schema.fbs."""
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
def run(
    program: ExportedProgram,
    inputs: list[Any],
    settings: dict[str, Any],
    config: ExecutorchBackendConfig | None,
) -> Sequence[Any]:
    placeholders = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    signature, notes = program.graph_signature, []
    count = len(signature.user_outputs)
    taken = [placeholders[spec.arg.name] for spec in signature.input_specs if spec.target is None]
    for node in taken:
        if torch.is_tensor(x := node.meta.get("val")) and not _is_supported(x):
            node.meta["val"] = x.contiguous()
            notes.append(f"ExecuTorch refuses the strides of {node.name}. Export it contiguous.")
    try:
        edge = to_edge_transform_and_lower(program, **settings)
    except ValueError as error:
        if "Cannot view a tensor" not in str(error):
            raise
        _keep_attention_strides(program)
        edge = to_edge_transform_and_lower(program, **settings)
        notes.append("A stock lowering fails on a view of attention's result. Clone that first.")
    if any(_KEPT_APART in node.meta for node in edge.exported_program().graph.nodes):
        notes.append("A stock lowering fails on a clone that is returned beside its source.")
    results = _execute(edge.to_executorch(config).buffer, list(map(_laid_out, inputs, taken)))
    outputs = Noted(results[len(results) - count :])
    outputs.notes = notes
    return outputs


def _execute(source: bytes | Path, inputs: list[Any]) -> Sequence[Any]:
    loaded = Runtime.get().load_program(source)
    names = sorted(loaded.method_names)
    if "forward" not in names and len(names) != 1:
        raise InputError(f"{source!s} has no method forward, only {names}")
    method = loaded.load_method("forward" if "forward" in names else names[0])

    def fit(at: int, x: Any) -> Any:
        """A file in half precision takes the reference's floats."""
        is_float = torch.is_tensor(x) and x.is_floating_point()
        return (
            x.half() if is_float and method.metadata.input_tensor_meta(at).dtype() == _HALF else x
        )

    return method.execute([fit(at, x) for at, x in enumerate(inputs)])


def run_file(path: Path, inputs: dict[str, Any]) -> Sequence[Any]:
    given = [
        x if not torch.is_tensor(x) or _is_supported(x) else x.contiguous() for x in inputs.values()
    ]
    with blaming(f"{path} can't be run on these inputs"):
        return _execute(path, given)


def coarsest(path: Path) -> torch.dtype:
    """What the file computes in, by its ops and XNNPACK's values: int8 is any quantization."""
    data = mapped(path)
    types: set[int] = set()
    for found in re.finditer(b"XN0[01]", data):
        # A flatbuffer starts with the offset of its root. Weights may hold the same four bytes.
        with suppress(Exception):
            start = found.start() - 4
            values = Table(data, start + int.from_bytes(data[start : start + 4], "little")).tables(
                2
            )
            kinds = [value.number(0, Uint8Flags) for value in values]
            if set(kinds) == {_XNN_PLAIN, _XNN_QUANTIZED}:
                return torch.int8
            if set(kinds) == {_XNN_PLAIN}:
                types.update(value.table(1).number(0, Int16Flags) for value in values)  # type: ignore[union-attr]
    if re.search(b"quantized_decomposed::|torchao::", data):
        return torch.int8
    return torch.float16 if _XNN_HALF in types else torch.float32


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
        node.meta[_KEPT_APART] = True
    module.recompile()
    return PassResult(module, bool(clashing))


def _is_supported(x: torch.Tensor) -> bool:
    return x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)


def _laid_out(value: Any, placeholder: Node) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    is_last = placeholder.meta["val"].dim_order() == (0, 2, 3, 1)
    return value.contiguous(memory_format=torch.channels_last) if is_last else value.contiguous()
