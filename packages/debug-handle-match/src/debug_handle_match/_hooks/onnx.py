"""Export a program to ONNX, and run that or a file with ONNX Runtime."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

import onnx_ir
import onnxruntime
import torch
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.onnx._internal.exporter._onnx_program import _from_ort_value, _to_ort_value

from .._errors import InputError, blaming
from .programs import Noted, leaves, rebuild

WRITTEN_INPUTS_COME_FIRST = False
_QUANTIZED = ("Quantize", "Dequantize", "DynamicQuantize", "QLinear", "QGemm", "QAttention")
_PACKED = ("Integer", "NBits", "Bnb4", "Quantized")


def run(program: ExportedProgram, inputs: list[Any], settings: dict[str, Any]) -> Sequence[Any]:
    signature = program.graph_signature
    taken = [spec for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT]
    given = [spec for spec in signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]
    constants = {at: spec.arg.value for at, spec in enumerate(given) if _is_constant(spec)}
    if constants:
        end = program.graph.output_node()
        pairs = zip(leaves(end.args[0]), signature.output_specs, strict=True)
        kept, specs = zip(*(pair for pair in pairs if not _is_constant(pair[1])), strict=True)
        end.args = (kept,)
        signature = dataclasses.replace(signature, output_specs=list(specs))
        program = rebuild(program, program.graph_module, signature, {}, inputs)
    _forget_pending_sizes(program)
    exported = torch.onnx.export(program, **{"verbose": False, **settings})
    _forget_pending_sizes(program)
    assert exported is not None
    traced = [getattr(end, "meta", {}).get("val") for end in program.graph.output_node().args[0]]
    variables = (x for x, spec in zip(inputs, taken, strict=True) if not _is_constant(spec))
    try:
        results = map(
            _as_traced, exported(*variables), traced[len(traced) - len(given) + len(constants) :]
        )
    finally:
        exported.release()
    outputs = Noted(constants[at] if at in constants else next(results) for at in range(len(given)))
    if any(value is not None for value in constants.values()):
        outputs.notes = ["A stock export to ONNX fails on an output that is a constant."]
    return outputs


@functools.cache
def warm_up() -> None:
    """Load the exporter's library of ops, or else every forked child would."""
    torch.onnx.export(torch.nn.ReLU().eval(), (torch.ones(1),), verbose=False)


def _forget_pending_sizes(program: ExportedProgram) -> None:
    """The exporter leaves a size that depends on data unclaimed, which fails the next lowering."""
    mode = detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    if mode and mode.shape_env:
        mode.shape_env.pending_fresh_unbacked_symbols.clear()


def _as_traced(value: torch.Tensor, traced: Any) -> torch.Tensor:
    """ONNX holds a complex number as a pair of reals."""
    return (
        torch.view_as_complex(value) if torch.is_tensor(traced) and traced.is_complex() else value
    )


def _is_constant(spec: Any) -> bool:
    return isinstance(spec.arg, ConstantArgument)


def run_file(path: str | os.PathLike[str], inputs: dict[str, Any]) -> list[Any]:
    """The inputs go by name if the file has the reference's names, and else in order."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # The exception says the same.
    with blaming(f"{path} can't be loaded"):
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [wanted.name for wanted in session.get_inputs()]
    if not inputs.keys() >= set(names):
        tensors = [x for x in inputs.values() if torch.is_tensor(x)]
        if len(tensors) != len(names):
            raise InputError(f"{path} takes {names}, and the reference takes {list(inputs)}")
        inputs = dict(zip(names, tensors, strict=True))
    with blaming(f"{path} fails on these inputs"):
        feed = {x.name: _to_ort_value(_fit(inputs[x.name], x.type)) for x in session.get_inputs()}
        return [_from_ort_value(x).clone() for x in session.run_with_ort_values(None, feed)]


def _fit(x: Any, wanted: str) -> Any:
    """A file in half precision takes the reference's floats."""
    if not torch.is_tensor(x):
        return x
    return (x.half() if wanted == "tensor(float16)" and x.is_floating_point() else x).contiguous()


def coarsest(path: str | os.PathLike[str]) -> torch.dtype:
    """What the file computes in: int8 stands for any quantization."""
    with blaming(f"{path} can't be loaded"):
        graph = onnx_ir.load(path).graph
    names = {node.op_type for node in graph.all_nodes()}
    if any(name.startswith(_QUANTIZED) or any(p in name for p in _PACKED) for name in names):
        return torch.int8
    dtypes = {value.dtype for value in (*graph.inputs, *graph.initializers.values())}
    return torch.float16 if onnx_ir.DataType.FLOAT16 in dtypes else torch.float32
