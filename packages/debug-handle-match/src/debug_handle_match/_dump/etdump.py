"""Read an ETDump and its debug buffer. Both are mapped, and no tensor is copied."""

import os
import struct
from dataclasses import dataclass, field
from typing import Any

import torch
from flatbuffers import number_types as types
from flatbuffers import table

from .._errors import InputError, blaming
from .._files import mapped

File = str | os.PathLike[str]

# The numbers below follow ExecuTorch's etdump_schema_flatcc.fbs and scalar_type.fbs.
_DTYPES = {
    0: torch.uint8, 1: torch.int8, 2: torch.int16, 3: torch.int32, 4: torch.int64,
    5: torch.float16, 6: torch.float32, 7: torch.float64, 11: torch.bool, 15: torch.bfloat16,
    22: torch.bits16, 27: torch.uint16, 28: torch.uint32, 29: torch.uint64,
}  # fmt: skip
#: For each type of number, its field in a Value and its encoding.
_NUMBERS = {
    1: (3, types.Int64Flags), 2: (6, types.BoolFlags), 3: (4, types.Float32Flags),
    4: (5, types.Float64Flags),
}  # fmt: skip
_TENSOR, _TENSOR_LIST = 5, 6


@dataclass
class Run:
    """What one execution of a method logged."""

    #: By instruction, and by a delegate's own name for an op inside it, or else None.
    values: dict[tuple[int, int | str | None], list[Any]] = field(default_factory=dict)
    #: The operator that each instruction called, or "DELEGATE_CALL".
    calls: dict[int, str] = field(default_factory=dict)
    #: Those, and the ones that only compute sizes or views.
    ran: set[int] = field(default_factory=set)
    #: The instructions that ran more than once, in a loop.
    repeated: set[int] = field(default_factory=set)
    outputs: list[Any] = field(default_factory=list)
    #: False if an instruction failed.
    finished: bool = True
    #: How many times the dump shows a method being loaded before this run.
    loads: int = 0


def read_runs(etdump: File, debug_buffer: File | None) -> list[Run]:
    """The runs that logged any value, in order. A dump does not say which method each one ran."""
    data = mapped(etdump, "the ETDump")
    if data[8:12] != b"ED00":
        raise InputError(f"{etdump} is not an ETDump: it lacks the identifier ED00")
    (size,) = struct.unpack_from("<I", data)
    if size + 4 > len(data):
        raise InputError(f"{etdump} is truncated: it has {len(data)} of its {size + 4} bytes")
    buffer = None if debug_buffer is None else mapped(debug_buffer, "the debug buffer")
    runs, loads = [], 0
    with blaming(f"{etdump} is corrupt"):
        root = Table(data, 4 + struct.unpack_from("<I", data, 4)[0])
        for block in root.tables(1):
            loads += block.text(0) == "Default"  # `Program::load_method` opens this block.
            run = _run(block, buffer, loads)
            if run.values or run.outputs:
                runs.append(run)
    if not runs:
        raise InputError(
            f"{etdump} holds no values. Run the model with a debug buffer, and with the event"
            " tracer's debug level at intermediate outputs"
        )
    return runs


class Table(table.Table):
    """A table whose fields go by their position in the schema."""

    def _at(self, index: int) -> int:
        return self.Offset(4 + 2 * index)

    def number(self, index: int, encoding: Any, default: Any = 0) -> Any:
        return self.GetSlot(4 + 2 * index, default, encoding)

    def text(self, index: int) -> str | None:
        at = self._at(index)
        return self.String(self.Pos + at).decode() if at else None

    def table(self, index: int) -> "Table | None":
        at = self._at(index)
        return Table(self.Bytes, self.Indirect(self.Pos + at)) if at else None

    def tables(self, index: int) -> "list[Table]":
        at = self._at(index)
        start, count = (self.Vector(at), self.VectorLen(at)) if at else (0, 0)
        return [Table(self.Bytes, self.Indirect(start + 4 * i)) for i in range(count)]

    def longs(self, index: int) -> list[int]:
        at = self._at(index)
        return self.GetVectorAsNumpy(types.Int64Flags, at).tolist() if at else []


def _run(block: Table, buffer: Any, loads: int) -> Run:
    run = Run(finished=block.text(0) != "Execute", loads=loads)
    pending: list[tuple[tuple[int, int | str | None], list[Any]]] = []
    for event in block.tables(3):
        if profile := event.table(0):
            for key, values in pending:
                run.values.setdefault(key, []).extend(values)
            pending.clear()
            name, instruction = profile.text(0) or "", profile.number(2, types.Int32Flags, -1)
            run.finished |= name == "Method::execute"
            if name in ("DELEGATE_CALL", "OPERATOR_CALL"):
                run.ran.add(instruction)
            if name == "DELEGATE_CALL" or name.startswith("native_call_"):
                if instruction in run.calls:
                    run.repeated.add(instruction)
                run.calls[instruction] = name.removeprefix("native_call_")
        elif (debug := event.table(2)) and (logged := debug.table(2)):
            number = debug.number(3, types.Int32Flags, -1)
            key = debug.number(1, types.Int32Flags, -1), debug.text(4) if number == -1 else number
            pending.append((key, _values(logged, buffer)))
    # Only tensors get the flag for outputs, but all outputs follow the last profiling event.
    run.outputs = [value for _, values in pending for value in values if run.finished]
    return run


def _values(logged: Table, buffer: Any) -> list[Any]:
    kind = logged.number(0, types.Int8Flags)
    if kind == _TENSOR and (tensor := logged.table(1)):
        return [_tensor(tensor, buffer)]
    if kind == _TENSOR_LIST and (tensors := logged.table(2)):
        return [_tensor(tensor, buffer) for tensor in tensors.tables(0)]
    if kind in _NUMBERS and (holder := logged.table(_NUMBERS[kind][0])):
        return [holder.number(0, _NUMBERS[kind][1])]
    return [None]


def _tensor(tensor: Table, buffer: Any) -> torch.Tensor:
    if buffer is None:
        raise InputError("the ETDump's tensors are in its debug buffer, which was not given")
    code, offset = tensor.number(0, types.Int8Flags), tensor.number(3, types.Int64Flags)
    sizes, strides = tensor.longs(1), tensor.longs(2)
    if code not in _DTYPES or len(sizes) != len(strides) or min([0, *sizes, *strides]) < 0:
        raise ValueError(f"a tensor has type {code}, sizes {sizes} and strides {strides}")
    dtype = _DTYPES[code]
    if 0 in sizes:
        return torch.empty(sizes, dtype=dtype)
    count = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if offset < 0:
        raise InputError("the debug buffer was too small for the run, and tensors were left out")
    if (end := offset + count * dtype.itemsize) > len(buffer):
        raise InputError(
            f"the debug buffer is truncated, or is another run's: it has {len(buffer)} bytes,"
            f" and the ETDump refers to byte {end}"
        )
    return torch.frombuffer(buffer, dtype=dtype, count=count, offset=offset).as_strided(
        sizes, strides
    )
