"""Read the parts of an ETRecord that a comparison needs.

ExecuTorch's own reader loads every program in the file, each with its own copy of the weights.
"""

import json
import os
import zipfile
from dataclasses import dataclass
from typing import Any

import torch
from executorch.exir.serde.export_serialize import SerializedArtifact
from executorch.exir.serde.serialize import deserialize
from torch.export import ExportedProgram

from .._archive import open_member
from .._errors import InputError

_EDGE, _TRANSFORMED = "edge_dialect_exported_program", "edge_after_transform"


@dataclass(frozen=True)
class Record:
    #: The program before lowering, if the record has it, and else the edge program.
    reference: ExportedProgram
    edge: ExportedProgram
    #: The handles of each instruction, in execution order.
    handles: dict[int, list[int]]
    #: For each call of a delegate, how many outputs it has.
    output_counts: dict[int, int]
    #: For each call of a delegate, the handles of the ops that it can log itself.
    inner_handles: dict[int, dict[str, list[int]]]
    inputs: Any


def read(path: str | os.PathLike[str], method: str) -> Record:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if "ETRECORD_V0" not in names:
            raise InputError(f"{path} is not an ETRecord")

        def table(name: str) -> dict[int, Any]:
            methods = json.loads(archive.read(name)) if name in names else {method: {}}
            if method not in methods:
                raise InputError(f"{path} has no method {method!r}, only {sorted(methods)}")
            return {int(instruction): value for instruction, value in methods[method].items()}

        def tensors(name: str) -> Any:
            with open_member(path, archive.getinfo(name)) as file:
                return torch.load(file, weights_only=True, map_location="cpu")

        def program(name: str, weights: bool) -> ExportedProgram:
            state = tensors(f"{name}_state_dict") if weights else {}
            rest = (archive.read(f"{name}_{part}") for part in ("constants", "example_inputs"))
            return deserialize(SerializedArtifact(archive.read(name), state, *rest))

        handles = {
            i: h if isinstance(h, list) else [h] for i, h in table("debug_handle_map").items()
        }
        has_source = method == "forward" and "exported_program" in names
        first = "exported_program" if has_source else f"{_EDGE}/{method}"
        last = next(
            name for name in (f"{_TRANSFORMED}/{method}", f"{_EDGE}/{method}") if name in names
        )
        reference = program(first, weights=True)
        has_inputs = method == "forward" and "representative_inputs" in names
        return Record(
            reference,
            reference if last == first else program(last, weights=False),
            handles,
            table("instruction_id_to_num_outs_map"),
            {i: entry["delegate_map"] or {} for i, entry in table("delegate_map").items()},
            tensors("representative_inputs") if has_inputs else None,
        )
