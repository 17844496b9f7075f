"""The private parts of torch that take an exported program apart and put it together."""

import functools
from collections.abc import Mapping, Sequence
from typing import IO, Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import ExportGraphSignature
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

leaves = pytree.tree_leaves
map_tensors = functools.partial(pytree.tree_map_only, torch.Tensor)


def load(file: IO[bytes]) -> ExportedProgram:
    """As `torch.export.load`, which would only log why it failed."""
    from torch.export.pt2_archive._package import load_pt2

    return load_pt2(file).exported_programs["model"]


def flat_inputs(
    program: ExportedProgram, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> list[Any]:
    """The user's inputs in the order of the placeholders. Raises if they don't fit."""
    expected = program.call_spec.in_spec
    wanted = pytree.tree_unflatten(["..."] * expected.num_leaves, expected)
    if len(args) != len(wanted[0]) or set(kwargs) != set(wanted[1]):
        raise TypeError(
            f"it takes {len(wanted[0])} positional and the keywords {sorted(wanted[1])},"
            f" not {len(args)} and {sorted(kwargs)}"
        )
    # Unlike plain flattening, this reads a dict by its keys, whatever their order.
    flat = expected.flatten_up_to((args, {name: kwargs[name] for name in wanted[1]}))
    paths = [path for path, _ in pytree.tree_flatten_with_path(wanted)[0]]
    program._check_input_constraints(list(zip(paths, flat, strict=True)))
    return flat


def nest(program: ExportedProgram, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Inputs that were listed flat, as a device takes them, in the program's own structure."""
    return pytree.tree_unflatten(leaves(inputs), program.call_spec.in_spec)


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


def schema(node: Node) -> torch.FunctionSchema | None:
    return getattr(node.target, "_schema", None)


def autocasts(node: Node, device: torch.device) -> bool:
    """Whether autocast has a rule for the op."""
    key = getattr(torch.DispatchKey, f"Autocast{device.type.upper()}")
    return isinstance(
        node.target, torch._ops.OpOverload
    ) and node.target.has_kernel_for_dispatch_key(key)
