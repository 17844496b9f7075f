"""Read the parts of an ETRecord that a comparison needs.

ExecuTorch's own reader loads every program in the file, each with its own copy of the weights.
"""

import functools
import io
import json
import os
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.exir.serde.export_serialize import SerializedArtifact
from executorch.exir.serde.serialize import deserialize
from torch.export import ExportedProgram

from .._dump.archive import Window, start_of, verify
from .._errors import InputError

_EDGE, _TRANSFORMED = "edge_dialect_exported_program", "edge_after_transform"
_QUANTIZED = re.compile(rb'"target": "[^"]*\.dequantize_')


@dataclass(frozen=True)
class Record:
    #: The program before lowering, if the record has that, and else the edge program.
    reference: ExportedProgram
    edge: ExportedProgram
    #: A reader for each weight of the reference that is still in the file.
    weights: dict[str, Callable[[], torch.Tensor]]
    #: Raises if those weights are damaged.
    verify_weights: Callable[[], None]
    #: The handles of each instruction, in execution order.
    handles: dict[int, list[int]]
    #: For each call of a delegate, how many outputs it has.
    output_counts: dict[int, int]
    #: For each call of a delegate, the handles of the ops that it can log itself.
    inner_handles: dict[int, dict[str, list[int]]]
    inputs: Any


def methods(path: str | os.PathLike[str]) -> list[str]:
    """The methods that have a graph. One that only returns a constant has none."""
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if "ETRECORD_V0" not in names:
        raise InputError(f"{path} is not an ETRecord")
    graphs = (name for name in names if f"{name}_state_dict" in names)
    return [name.partition("/")[2] for name in graphs if name.startswith(f"{_EDGE}/")]


def read(path: str | os.PathLike[str], method: str) -> Record:
    if method not in (known := methods(path)):
        raise InputError(f"{path} has no method {method!r}, only {sorted(known)}")
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()

        def table(name: str) -> dict[int, Any]:
            entries = json.loads(archive.read(name))[method] if name in names else {}
            return {int(instruction): value for instruction, value in entries.items()}

        def program(name: str, state: dict[str, Any]) -> ExportedProgram:
            rest = (archive.read(f"{name}_{part}") for part in ("constants", "example_inputs"))
            return _program(archive.read(name), state, *rest)

        handles = {
            i: h if isinstance(h, list) else [h] for i, h in table("debug_handle_map").items()
        }
        last = next(
            name for name in (f"{_TRANSFORMED}/{method}", f"{_EDGE}/{method}") if name in names
        )
        has_source = method == "forward" and "exported_program" in names
        first = "exported_program" if has_source else f"{_EDGE}/{method}"
        if first != last and not _can_judge(archive.read(first), archive.read(last)):
            first = last
        member = archive.getinfo(f"{first}_state_dict")
        state, weights = _weights(path, archive, member)
        reference = program(first, state)
        edge = reference if last == first else program(last, {})
        has_inputs = method == "forward" and "representative_inputs" in names
        return Record(
            reference,
            edge,
            weights,
            functools.partial(verify, path, member),
            handles,
            table("instruction_id_to_num_outs_map"),
            {i: entry["delegate_map"] or {} for i, entry in table("delegate_map").items()},
            _load(archive.read("representative_inputs")) if has_inputs else None,
        )


def _can_judge(source: bytes, edge: bytes) -> bool:
    """A program can't if it is the float form of a quantized one, or holds torchao's tensors."""
    is_float = _QUANTIZED.search(edge) and not _QUANTIZED.search(source)
    return not is_float and b"access_subclass_inner_tensor" not in source


def _program(text: bytes, *parts: Any) -> ExportedProgram:
    content = json.loads(text)
    # ExecuTorch 1.6 writes any constant output, but reads only an int or None.
    # Constants are not judged, so any will do.
    outputs = content["graph_module"]["graph"]["outputs"]
    for index, output in enumerate(outputs):
        if output.keys() & {"as_float", "as_bool", "as_string"}:
            outputs[index] = {"as_int": 0}
    program: ExportedProgram = deserialize(SerializedArtifact(json.dumps(content).encode(), *parts))
    # An edge op wraps one of torch's, and only that one compares equal to the reference's.
    for node in program.graph.nodes:
        if isinstance(node.target, EdgeOpOverload):
            node.target = node.target._op
    return program


def _weights(
    path: str | os.PathLike[str], archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> tuple[dict[str, Any], dict[str, Callable[[], torch.Tensor]]]:
    """A state dict on the meta device, and readers of its tensors."""
    if member.compress_type != zipfile.ZIP_STORED:  # The record has been packed again.
        return _load(archive.read(member)), {}
    start = start_of(path, member)
    with Window(path, start, member.file_size) as file:
        state = torch.load(file, weights_only=True, map_location="meta")

    @functools.lru_cache(maxsize=8)  # Two runs of the reference go in step.
    def read(like: torch.Tensor, offset: int) -> torch.Tensor:
        data = torch.empty(like.untyped_storage().nbytes(), dtype=torch.uint8)
        with open(path, "rb") as file:
            file.seek(start + offset)
            file.readinto(data.numpy().data)
        return data.view(like.dtype).as_strided(like.shape, like.stride(), like.storage_offset())

    return state, {
        name: functools.partial(read, like, like.untyped_storage()._checkpoint_offset)
        for name, like in state.items()
    }


def _load(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True, map_location="cpu")
