"""`compare`: check its arguments, and choose between compiling a function and exporting it."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram
from tqdm.auto import tqdm

from . import _files, backends
from ._child import Children
from ._compiled.case import Bench
from ._compiled.check import Check
from ._errors import BackendError, InputError, blaming
from ._graph.model import inputs
from ._heap import settled
from ._hooks import compiler
from ._judge.tolerance import Limits
from ._report.report import Report
from ._run.beyond import Beyond
from ._run.lowered import Lowering
from ._run.shipped import backend_for
from ._whole.program import Call

BUDGET = 4 << 30
TIMEOUT = 900.0
_Model = ExportedProgram | Callable[..., Any] | str | os.PathLike[str]


@settled()
def compare(
    reference: _Model,
    args: Any = None,
    candidate: _Model | None = None,
    backend: str | backends.Backend | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    calls: Sequence[tuple[Any, ...] | Mapping[str, Any] | Callable[[], Any]] | None = None,
    backward: bool | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    min_sqnr: float = Limits.min_sqnr,
    memory_budget: int = BUDGET,
    timeout: float | None = TIMEOUT,
    isolate: bool = True,
    progress: bool | None = None,
) -> Report:
    """Run `candidate` on `backend`, and find the ops that disagree with `reference` in eager.

    Args:
        reference: The module, function or exported program that is taken to be right. With
            "inductor" and no candidate, it is anything that `torch.compile` takes. It is left as it
            was, and so are the inputs, gradients, optimizers and the random state.
        args, kwargs: Its inputs. `args` is a tuple, a tensor, a dict by name, or a file of those.
            An `ExportedProgram` has its example inputs by default.
        candidate: A rewritten or quantized form of the reference, or the path of a `.pte` or
            `.onnx` file. By default, the reference.
        backend: "eager", "inductor", "aot_inductor", "onnxruntime", "executorch", "xnnpack", the
            name of another that is installed, or a `backends.Backend`. By default "xnnpack", or
            the runtime of the candidate's file.
        calls: In place of `args`, several calls to make in turn under `torch.compile`. Each is a
            tuple of arguments or a dict of keywords. A function among them is run in plain Python
            at that point, to change a setting.
        backward: Whether to check gradients, on "eager" and "inductor". By default they are checked
            if grad mode is on, and an argument requires grad or a module is in training.
        rtol, atol: Allow each element `atol + rtol * abs(expected)`, instead of a tolerance that
            follows the dtype and the op. If only one is given, the other is 0.
        min_sqnr: A quantized model fails if its output, or an op by itself, has an SQNR under
            this many decibels.
        memory_budget: The most bytes of intermediate values to hold at once. A model that has more
            is lowered several times, with a part of them exposed each time.
        timeout: The seconds after which one lowering with its run counts as a hang.
        isolate: Run the backend in child processes, so that a crash or a hang is survived.
        progress: Show a progress bar. By default, only on a terminal.

    Raises:
        InputError: An argument is wrong, or the reference can't run on the inputs.
        BackendError: The backend fails, and no op is the cause.
    """
    reference, candidate = _files.model(reference), _files.model(candidate, may_be_lowered=True)
    if backend is None:
        backend = backend_for(candidate) if isinstance(candidate, Path) else "xnnpack"
    runner = backends.find(backend) if isinstance(backend, str) else backend
    if not callable(runner):
        raise InputError(f"backend must be a name or a callable, not {type(backend).__name__}")
    for role, model in (
        ("reference", reference),
        ("candidate", reference if candidate is None else candidate),
    ):
        if not (callable(model) or isinstance(model, Path)):
            kinds = "a module, a function or an ExportedProgram"
            raise InputError(f"{role} must be {kinds}, not {type(model).__name__}")
    if not isinstance(memory_budget, int | float) or not memory_budget > 0:
        raise InputError(f"memory_budget must be a positive number of bytes, not {memory_budget!r}")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise InputError(f"timeout must be a positive number of seconds or None, not {timeout!r}")
    if not isinstance(backward, bool | None):
        raise InputError(f"backward must be True, False or None, not {backward!r}")
    if backward and not isinstance(runner, backends.Eager | backends.Inductor):
        raise InputError('gradients can be checked only on the backends "eager" and "inductor"')
    limits = Limits(rtol, atol, min_sqnr, getattr(runner, "accumulates_in_float32", False))
    name = (
        backend if isinstance(backend, str) else getattr(runner, "__name__", type(runner).__name__)
    )
    settings = compiler.settings_of(reference) if isinstance(runner, backends.Inductor) else {}
    reference, candidate = compiler.uncompiled(reference), compiler.uncompiled(candidate)
    is_exported = candidate is not None or isinstance(reference, ExportedProgram)
    compiles = isinstance(runner, backends.Inductor) and not is_exported
    if calls is not None and not compiles:
        raise InputError('calls needs backend="inductor", a module or a function, and no candidate')
    sequence = _sequence(reference, args, kwargs, calls)
    quiet = None if progress is None else not progress
    bar = functools.partial(tqdm, total=2, unit="lowering", leave=False, disable=quiet)
    children = Children(timeout, enabled=isolate, spawns=not isinstance(runner, backends.Eager))
    with contextlib.closing(children):
        bench = None
        if isinstance(runner, backends.Inductor):
            bench = Bench(compiler.Compiler(runner.settings or settings), children, limits)
        if children.forks and hasattr(runner, "warm_up"):
            with blaming("the backend failed", BackendError):
                runner.warm_up()
        if bench and compiles:
            report = Check.apart(reference, sequence, backward, bench, memory_budget, bar, name)
        else:
            lowering = Lowering(runner, children, limits, memory_budget)
            with bar(desc="exporting") as shown:
                beyond = Beyond(lowering, bench, shown, reference, candidate, sequence[0], backward)
                report = beyond.report(name)
    if children.unguarded:
        line = f"Crashes and hangs, since a fresh process can't run the model: {children.unguarded}"
        report = dataclasses.replace(report, unchecked=(*report.unchecked, line))
    return report


def _sequence(reference: Any, args: Any, kwargs: Any, calls: Any) -> list[Any]:
    if calls is None:
        return [inputs(reference, args, kwargs)]
    if args is not None or kwargs is not None:
        raise InputError("give either calls, or args and kwargs")
    if not isinstance(calls, list | tuple) or all(map(callable, calls)):
        raise InputError("calls must be a list with at least one tuple of arguments in it")

    def parse(call: Any) -> Call | Callable[[], Any]:
        if isinstance(call, Mapping):
            return (), dict(call)
        return call if callable(call) else inputs(reference, call, {})

    return list(map(parse, calls))
