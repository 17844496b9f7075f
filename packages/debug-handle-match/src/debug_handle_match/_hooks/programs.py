"""The private parts of torch that take an exported program apart and put it together."""

import functools
import io
import operator
import tempfile
import types
from collections.abc import Mapping, Sequence
from typing import IO, Any

import torch
from torch._export.verifier import Verifier
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

#: A library that is linked to the OpenMP that torch uses.
LIBRARY = torch._C.__file__
leaves = pytree.tree_leaves
map_leaves = pytree.tree_map
map_tensors = functools.partial(pytree.tree_map_only, torch.Tensor)


class Noted(list[Any]):
    """A backend's outputs, with what it did otherwise than a stock lowering."""

    notes: Sequence[str] = ()


def load(file: IO[bytes]) -> ExportedProgram:
    """As `torch.export.load`, which would only log why it failed."""
    from torch.export.pt2_archive._package import load_pt2

    return load_pt2(file).exported_programs["model"]


def reduce(program: ExportedProgram) -> tuple[Any, tuple[Any, ...]]:
    """How to pickle a program, whose traced values are fake tensors."""
    if program.verifiers == [_Anything]:
        return around, (program.graph_module, program.example_inputs[0])
    torch.export.save(program, file := io.BytesIO())
    return load, (io.BytesIO(file.getvalue()),)


def reduce_op(value: object) -> tuple[Any, tuple[Any, ...]] | None:
    """How to pickle an operator, if this is one."""
    is_op = isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return (operator.attrgetter(str(value)), (torch.ops,)) if is_op else None


def flat_inputs(
    program: ExportedProgram, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> list[Any]:
    """The user's inputs in the order of the placeholders. Raises if they don't fit."""
    expected = program.call_spec.in_spec
    wanted = pytree.tree_unflatten(["..."] * expected.num_leaves, expected)
    signature = program.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or []
    if len(names) == len(wanted[0]) + len(wanted[1]) == len(args) + len(kwargs):
        by_name = dict(zip(names, args, strict=False)) | dict(kwargs)
        if by_name.keys() == set(names):  # Each may be given by position or by name.
            args = tuple(by_name.pop(name) for name in names[: len(wanted[0])])
            kwargs = by_name
    if len(args) != len(wanted[0]) or set(kwargs) != set(wanted[1]):
        raise TypeError(
            f"it takes {len(wanted[0])} positional and the keywords {sorted(wanted[1])},"
            f" not {len(args)} and {sorted(kwargs)}"
            + f". The names of its arguments are {names}"
            * bool(names and wanted[0])
        )
    # Unlike plain flattening, this reads a dict by its keys, whatever their order.
    flat = expected.flatten_up_to((args, {name: kwargs[name] for name in wanted[1]}))
    paths = [path for path, _ in pytree.tree_flatten_with_path(wanted)[0]]
    program._check_input_constraints(list(zip(paths, flat, strict=True)))
    return flat


def nest(program: ExportedProgram, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Inputs that were listed flat, as a device takes them, in the program's own structure."""
    return pytree.tree_unflatten(leaves(inputs), program.call_spec.in_spec)


def nest_outputs(program: ExportedProgram, outputs: Sequence[Any]) -> Any:
    return pytree.tree_unflatten(outputs, program.call_spec.out_spec)


def rebuild(
    program: ExportedProgram,
    module: GraphModule,
    signature: ExportGraphSignature,
    state: Mapping[str, Any],
    inputs: Sequence[Any],
) -> ExportedProgram:
    """`program` around another graph. It takes flat inputs and returns a flat tuple."""
    call = ModuleCallSignature(
        inputs=[],
        outputs=[],
        in_spec=pytree.tree_structure((tuple(0 for _ in inputs), {})),
        out_spec=pytree.tree_structure(tuple(0 for _ in signature.user_outputs)),
    )
    return ExportedProgram(
        root=module,
        graph=module.graph,
        graph_signature=signature,
        state_dict={name: state.get(name, old) for name, old in program.state_dict.items()},
        range_constraints=dict(program.range_constraints),
        module_call_graph=[ModuleCallEntry("", call)],
        example_inputs=(tuple(inputs), {}),
        constants={name: state.get(name, old) for name, old in program.constants.items()},
        verifiers=program.verifiers,
    )


class _Anything(Verifier):
    dialect = "debug-handle-match"

    def __new__(cls) -> Any:
        return types.SimpleNamespace(check=lambda program: None)


def around(module: GraphModule, inputs: Sequence[Any]) -> ExportedProgram:
    """A program for a graph that takes and returns tensors, though it may not pass as exported."""
    end = module.graph.output_node()
    end.args = (tuple(leaves(end.args[0])),)
    module.graph.set_codegen(torch.fx.CodeGen())
    taken, given = module.graph.find_nodes(op="placeholder"), leaves(end.args[0])
    signature = ExportGraphSignature(
        [InputSpec(InputKind.USER_INPUT, TensorArgument(node.name), None) for node in taken],
        [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(node.name), None) for node in given],
    )
    blank = types.SimpleNamespace(
        state_dict={}, constants={}, range_constraints={}, verifiers=[_Anything]
    )
    return rebuild(blank, module, signature, {}, inputs)  # type: ignore[arg-type]


def run_ahead_of_time(program: ExportedProgram, inputs: list[Any], settings: Any) -> list[Any]:
    from torch._inductor import aoti_compile_and_package, aoti_load_package

    with tempfile.TemporaryDirectory() as folder:
        where = {"package_path": f"{folder}/model.pt2", "inductor_configs": dict(settings)}
        results = aoti_load_package(aoti_compile_and_package(program, **where))(*inputs)  # type: ignore[arg-type]
        return map_tensors(torch.clone, list(results))  # One may be a constant of the library.


def schema(node: Node) -> torch.FunctionSchema | None:
    return getattr(node.target, "_schema", None)


def autocasts(node: Node, device: torch.device) -> bool:
    """Whether autocast has a rule for the op."""
    key = getattr(torch.DispatchKey, f"Autocast{device.type.upper()}")
    return isinstance(
        node.target, torch._ops.OpOverload
    ) and node.target.has_kernel_for_dispatch_key(key)
