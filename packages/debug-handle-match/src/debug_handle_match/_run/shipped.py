"""A candidate that is a `.pte` or `.onnx` file, of which only the outputs can be seen."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from .. import _files, backends
from .._child import Children
from .._errors import BackendError, InputError
from .._graph import ops
from .._graph.model import Model
from .._judge.distance import distance
from .exported import Exported

OUTPUTS_ONLY = "The values inside {}, of which only the outputs can be seen."


def backend_for(path: Path) -> str:
    """The backend that lowers as the file most likely was."""
    if (kind := _files.kind(path)) not in (".pte", ".onnx"):
        raise InputError(f"{path} is neither a .pte nor an .onnx file")
    if kind == ".onnx":
        return "onnxruntime"
    return "xnnpack" if _files.mapped(path).find(b"XnnpackBackend") >= 0 else "executorch"


class Shipped:
    is_reference = False

    def __init__(self, reference: Model, path: Path, children: Children, names: list[str]) -> None:
        """`names` are the arguments of the reference, in the order that a file takes them."""
        self.path, self._reference = path, reference
        hooks = backends.hooks("onnx" if backend_for(path) == "onnxruntime" else "executorch")
        is_named = {node.name for node in reference.inputs} <= set(names)
        nodes = sorted(reference.inputs, key=lambda n: names.index(n.name) if is_named else 0)
        inputs = deepcopy({node.name: reference.values[node] for node in nodes})
        results = children.run(functools.partial(hooks.run_file, path, inputs))
        ends = reference.outputs
        if len(results) < len(ends):  # ONNX leaves out a None.
            ends = [end for end in ends if end is not None]
        written = len(reference.memory.lasting_writes) if hooks.WRITTEN_INPUTS_COME_FIRST else 0
        if not 0 <= len(results) - len(ends) <= written:
            raise InputError(
                f"{path} has {len(results)} outputs, and the reference has {len(ends)}"
            )
        pairs = zip(reversed(ends), reversed(results), strict=False)
        self._values = {end: value for end, value in pairs if isinstance(end, Node)}
        coarsest = hooks.coarsest(path)
        self._is_quantized = coarsest == torch.int8
        self.dtypes = {node: getattr(x, "dtype", None) for node, x in self._values.items()}
        if coarsest == torch.float16:
            floats = (n for n, dtype in self.dtypes.items() if dtype and dtype.is_floating_point)
            self.dtypes |= dict.fromkeys(floats, coarsest)

    def run(self, nodes: Collection[Node]) -> dict[Node, Any]:
        return {node: self._values[node] for node in nodes}

    @contextmanager
    def untouched(self) -> Iterator[Callable[[], dict[Node, Any]]]:
        yield lambda: self._values

    def is_like(self, other: Exported, error: float | None) -> bool:
        """Whether their outputs are far closer to each other than this error."""
        with suppress(BackendError), other.untouched() as outputs:
            gaps = [distance(value, self._values[node]) for node, value in outputs().items()]
            return max(gaps) <= (error or 0) / 100
        return False

    def quantized(self, nodes: Collection[Node]) -> set[Node]:
        is_ours = any(map(ops.is_quantized, self._reference.graph.nodes))
        return set(nodes) if self._is_quantized and not is_ours else set()
