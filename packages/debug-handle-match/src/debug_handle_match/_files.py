"""Read models and inputs as people save them, and say what a file is if it is something else."""

import mmap
import os
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch.export import ExportedProgram

from ._errors import InputError, blaming
from ._hooks.programs import load, map_leaves

_NAMES = {
    ".pt2": "a program from torch.export.save",
    "aoti": "a package from AOTInductor",
    "etrecord": "an ETRecord",
    ".pte": "an ExecuTorch program (.pte)",
    ".onnx": "an ONNX model",
    ".pt": "a file from torch.save",
    ".npy": "a NumPy array",
    ".npz": "an archive of NumPy arrays",
    ".safetensors": "a safetensors file",
}


def mapped(path: str | os.PathLike[str], what: object = None) -> Any:
    with blaming(f"{what or path} can't be read"), open(path, "rb") as file:
        empty = os.fstat(file.fileno()).st_size == 0
        # Copy-on-write, because torch has no read-only tensors. The file stays as it is.
        return b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)


def kind(path: Path) -> str:
    """By its content, whatever its name. "" if it is none of those that we know."""
    start = mapped(path)[:16]
    if start.startswith(b"PK") and zipfile.is_zipfile(path):
        with blaming(f"{path} can't be read"), zipfile.ZipFile(path) as archive:
            # What is left of a truncated archive may end with another that was inside it.
            is_whole = any(member.header_offset == 0 for member in archive.infolist())
            names = "\n".join(archive.namelist()) * is_whole
        members = {
            ".pt2": "/models/model.json$",
            "aoti": "/aotinductor/",
            "etrecord": "^ETRECORD_V0$",
        }
        members |= {".pt": "/data.pkl$", ".npz": r"\.npy$"}
        return next((k for k, name in members.items() if re.search(name, names, re.M)), "")
    starts = {".pte": rb"....ET\d\d", ".npy": b"\x93NUMPY", ".safetensors": rb"....\0\0\0\0\{"}
    starts |= {".pt": b"\x80[\x02-\x05]", ".onnx": b"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]"}
    return next((k for k, pattern in starts.items() if re.match(pattern, start, re.S)), "")


def program(path: Path) -> ExportedProgram:
    if (found := kind(path)) != ".pt2":
        what = f"is {_NAMES[found]}, and" if found else "is truncated, or"
        hint = ". Give it as the candidate, beside its .pt2" * (found in (".pte", ".onnx"))
        raise InputError(f"{path} {what} was not written by torch.export.save{hint}")
    with blaming(f"{path} can't be loaded"), path.open("rb") as file:
        return load(file)


def model(given: Any, *, may_be_lowered: bool = False) -> Any:
    """A path becomes a program, unless it is of a file that is to run as it is."""
    if not isinstance(given, str | os.PathLike):
        return given
    path = Path(given).expanduser()
    return path if may_be_lowered and kind(path) in (".pte", ".onnx") else program(path)


def inputs(path: Path) -> Any:
    """A tensor, a sequence of arguments, or a dict of them by name."""
    found = kind(path)
    with blaming(f"{path} can't be read"):
        if found == ".safetensors":
            return safetensors.torch.load_file(path)
        if found == ".npy":
            return tensors(np.load(path))
        if found == ".npz":
            with np.load(path) as arrays:
                unnamed = [f"arr_{number}" for number in range(len(arrays))]
                is_unnamed = set(arrays) == set(unnamed)
                return tensors([arrays[name] for name in unnamed] if is_unnamed else dict(arrays))
        if found == ".pt":
            return _unpickled(path)
    what = _NAMES.get(found, "truncated, or of another format")
    raise InputError(
        f"{path} is {what}. Inputs are read from .npy, .npz, safetensors and torch.save"
    )


def tensors(tree: Any) -> Any:
    def convert(x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        return torch.from_numpy(x.astype(x.dtype.newbyteorder("="), order="C"))

    return map_leaves(convert, tree)


class _Batch:
    """Stands in for a class of transformers, so that none of its code has to run."""

    data: dict[str, Any]

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.data = state.get("data", {}) if isinstance(state, dict) else {}


def _unpickled(path: Path) -> Any:
    classes = ["tokenizers.Encoding", "transformers.tokenization_utils_base.BatchEncoding"]
    classes.append("transformers.feature_extraction_utils.BatchFeature")
    classes.append("transformers.image_processing_base.BatchFeature")
    try:
        with torch.serialization.safe_globals([(_Batch, name) for name in classes]):
            where = None if torch.cuda.is_available() else "cpu"
            loaded = torch.load(path, where, weights_only=True)
    except pickle.UnpicklingError:  # Its text recommends an option that we lack.
        raise InputError(f"{path} does not hold plain tensors written by torch.save") from None
    return loaded.data if isinstance(loaded, _Batch) else loaded
