"""The runtimes that `compare` can test, and the shape of one of your own."""

import importlib
from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import Any, Protocol

import torch
from torch.export import ExportedProgram

from ._errors import InputError, blaming, needing
from ._hooks import compiler
from ._hooks.programs import run_ahead_of_time

__all__ = [
    "AotInductor",
    "Backend",
    "Eager",
    "ExecuTorch",
    "Inductor",
    "OnnxRuntime",
    "Xnnpack",
    "find",
    "names",
]

_GROUP = "debug_handle_match.backends"


class Backend(Protocol):
    """Lowers a program, runs it once and returns its outputs.

    The program takes flat positional inputs and returns a flat tuple. It and the inputs are copies
    that the backend may change, but the parameters' memory is the user's. A backend that adds up
    half values in float32 gets tighter tolerances if it has `accumulates_in_float32 = True`.

    It runs in a child process. If that is a fork, its `warm_up()`, if it has one, is called first
    in the parent, to load what every child would need.
    """

    def __call__(self, program: ExportedProgram, inputs: list[Any], /) -> Sequence[Any]: ...


class Eager:
    """PyTorch's own kernels. Use it to test a rewritten candidate apart from any compiler."""

    accumulates_in_float32 = True

    def __call__(self, program: ExportedProgram, inputs: list[Any], /) -> Sequence[Any]:
        return program.module(check_guards=False)(*inputs)


class Inductor:
    """`torch.compile`, on the device of the inputs. Keywords, such as `mode`, are passed on."""

    accumulates_in_float32 = True

    def __init__(self, **settings: Any) -> None:
        self.settings = settings

    def __call__(self, program: ExportedProgram, inputs: list[Any], /) -> Sequence[Any]:
        settings: dict[str, Any] = {"fullgraph": True, "dynamic": bool(program.range_constraints)}
        settings |= self.settings
        return torch.compile(program.module(check_guards=False).forward, **settings)(*inputs)

    def warm_up(self) -> None:
        compiler.warm_up()


class AotInductor:
    """AOTInductor, on the device of the inputs. Keywords are its `inductor_configs`."""

    accumulates_in_float32 = True

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def __call__(self, program: ExportedProgram, inputs: list[Any], /) -> Sequence[Any]:
        return run_ahead_of_time(program, inputs, self._settings)

    def warm_up(self) -> None:
        compiler.warm_up()


class OnnxRuntime:
    """ONNX Runtime. Keywords, such as `opset_version`, go to `torch.onnx.export`."""

    drops_writes = "ONNX has no state. Take the old value as an input, and return the new one"

    def __init__(self, **settings: Any) -> None:
        hooks("onnx")
        self._settings = settings

    def __call__(self, program: ExportedProgram, inputs: list[Any], /) -> Sequence[Any]:
        return hooks("onnx").run(program, inputs, self._settings)

    def warm_up(self) -> None:
        hooks("onnx").warm_up()


class ExecuTorch:
    """ExecuTorch's portable kernels.

    `config` goes to `to_executorch`, and the other keywords to `to_edge_transform_and_lower`.
    """

    drops_first_values = (
        "ExecuTorch stores no value for a buffer that is written. Lower with"
        " ExecutorchBackendConfig(passes=[InitializedMutableBufferPass({names})]). compare()"
        " takes the same, as in backends.Xnnpack(config=...)"
    )

    def __init__(self, *, config: Any = None, **settings: Any) -> None:
        self._config, self._settings = config, settings

    def __call__(self, program: ExportedProgram, inputs: list[Any], /) -> Sequence[Any]:
        return hooks("executorch").run(program, inputs, self._settings, self._config)

    def warm_up(self) -> None:
        hooks("executorch").warm_up()


class Xnnpack(ExecuTorch):
    """ExecuTorch with the XNNPACK delegate."""

    def __init__(self, transform_passes: Sequence[Any] = (), **settings: Any) -> None:
        own = hooks("executorch")
        settings.setdefault("partitioner", [own.XnnpackPartitioner()])
        super().__init__(transform_passes=[*transform_passes, own.keep_copies_apart], **settings)


def names() -> list[str]:
    """The names of the installed backends."""
    return sorted(entry_points(group=_GROUP).names)


def find(name: str) -> Backend:
    """The backend that the entry point `name` makes."""
    if name not in names():
        raise InputError(
            f"there is no backend {name!r}; the installed ones are {', '.join(names())}"
        )
    with blaming(f"the backend {name!r} can't be loaded"):
        return entry_points(group=_GROUP)[name].load()()


def hooks(name: str) -> Any:
    """Our module for a runtime, which is imported only when it is needed."""
    extra = "onnxruntime" if name == "onnx" else name
    with needing(extra, ', or choose the backend "eager" or "inductor"'):
        return importlib.import_module(f"._hooks.{name}", __package__)
