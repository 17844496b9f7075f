"""Run a job in another process, so that a kernel that crashes or hangs leaves the caller alive.

A forked child is the caller as it stands, with whatever it has registered or patched. Where a fork
can't work, as on a machine with a GPU, a fresh Python is started and sent the job by pickle.
"""

import contextlib
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import IO, Any, TypeVar

import cloudpickle  # type: ignore[import-untyped]
import torch

from ._errors import BackendError, Crash, InputError, summary
from ._fork import Fork, can_fork
from ._heap import trim
from ._hooks import compiler, programs
from ._hooks.dispatch import is_dense
from ._whole.state import memory

T = TypeVar("T")
_SERVE = "from debug_handle_match._child import serve; serve()"


class Children:
    """Starts jobs, each of which gets `timeout` seconds. Unless `enabled`, they run right here."""

    def __init__(
        self, timeout: float | None = None, *, enabled: bool = True, spawns: bool = True
    ) -> None:
        self.timeout = timeout
        self.forks = enabled and can_fork()
        self._spawns = enabled and spawns and not self.forks
        self._fresh: subprocess.Popen[str] | None = None
        #: Why a job had to run without the protection of a child, if one did.
        self.unguarded = ""

    def run(self, job: Callable[[], T], *, here: bool = False) -> T:
        with self.start(job, here=here) as result:
            return result()

    @contextlib.contextmanager
    def start(self, job: Callable[[], T], *, here: bool = False) -> Iterator[Callable[[], T]]:
        """Yields a function that waits for the result. A fork works meanwhile.

        `here` marks a job of `torch.compile`. It needs autograd, and whatever this process has
        registered or patched, so a fresh Python only rehearses it before it runs here.
        """
        if not self.forks:
            yield (lambda: self._rehearsed(job, here)) if self._spawns else job
            return
        with tempfile.TemporaryDirectory() as folder:
            _flush()
            child = Fork(lambda: _attempt(job, Path(folder, "result")), autograd=here)
            started = time.monotonic()
            try:
                yield lambda: _unpack(self._wait(child, Path(folder, "result"), started))
            finally:
                child.kill()

    def close(self) -> None:
        if self._fresh:
            with self._fresh as process:
                process.kill()
            self._fresh = None

    def _rehearsed(self, job: Callable[[], T], here: bool) -> T:
        with tempfile.TemporaryDirectory() as folder:
            try:
                _write((compiler.switches(), job, here), Path(folder, "job"))
            except Exception as error:
                self.unguarded = summary(error)
                return job()
            self._fresh = process = self._fresh or subprocess.Popen(
                [sys.executable, "-c", _SERVE],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                text=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
            print(folder, file=process.stdin, flush=True)
            try:
                result, failure = self._wait(process, Path(folder, "result"), time.monotonic())
                if isinstance(failure, Crash):
                    raise failure
            except BaseException:
                self.close()
                raise
        if failure or here:
            result = job()
            self.unguarded = summary(failure) if failure else self.unguarded
        return result

    def _wait(self, child: Any, path: Path, started: float) -> tuple[Any, Exception | None]:
        while True:
            status = child.poll()
            if path.exists():
                with path.open("rb") as file:
                    return pickle.load(file)
            if status is not None:
                how = f"status {status}" if status >= 0 else signal.Signals(-status).name
                raise Crash(f"the backend crashed: its process ended with {how}")
            if self.timeout and time.monotonic() > started + self.timeout:
                raise Crash(f"the backend hung: it had not finished after {self.timeout:g} s")
            time.sleep(0.01)


def serve() -> None:
    """The fresh Python's main loop. Each line of its input is a folder that holds a job."""
    warnings.simplefilter("ignore")  # The caller would repeat them.
    for line in sys.stdin:

        def job(folder: Path = Path(line.rstrip("\n"))) -> Any:  # noqa: B008
            with (folder / "job").open("rb") as file:
                switches, given, rehearsal = pickle.load(file)
            try:
                exec(switches)
                result = given()
            finally:
                _check_device()
            return None if rehearsal else result

        _attempt(job, Path(line.rstrip("\n"), "result"))


def _check_device() -> None:
    """After an illegal access or a device-side assert, the process can't use CUDA again."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except Exception as error:
        raise Crash(f"the backend crashed: {summary(error)}") from None


def _attempt(job: Callable[[], Any], path: Path) -> None:
    try:
        result = job()
        trim()  # This walks the heap, so that a kernel that has overrun a buffer crashes now.
        _flush()
        _write((result, None), path)
    except Exception as error:
        ours = isinstance(error, InputError | BackendError)
        sent = type(error)(*error.args) if ours else RuntimeError(summary(error))
        sent.add_note("In a child process:\n" + "".join(traceback.format_exception(error)))
        _write((None, sent), path)


def _unpack(outcome: tuple[Any, Exception | None]) -> Any:
    if outcome[1]:
        raise outcome[1]
    return outcome[0]


class _Pickler(cloudpickle.Pickler):
    """torch's own way loses which tensors share memory, and can't load its newer dtypes."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._bytes: dict[torch.UntypedStorage, torch.Tensor] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.export.ExportedProgram):
            return programs.reduce(value)
        if (
            type(value) is torch.Tensor
            and is_dense(value)
            and not (value.is_conj() or value.is_neg())
        ):
            held = self._bytes.setdefault(value.untyped_storage(), memory(value))
            if held is not value:
                layout = value.storage_offset(), tuple(value.shape), value.stride()
                return _tensor, (held, value.dtype, layout, value.requires_grad)
        # cloudpickle refuses torch's own kinds of module, such as `torch.ops`.
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value:
            return importlib.import_module, (value.__name__,)
        return programs.reduce_op(value) or super().reducer_override(value)


def _tensor(
    held: torch.Tensor, dtype: torch.dtype, layout: Any, requires_grad: bool
) -> torch.Tensor:
    tensor = held.new_empty(0, dtype=dtype).set_(held.untyped_storage(), *layout)
    return tensor.requires_grad_(requires_grad)


def _write(value: Any, path: Path) -> None:
    """The file appears only when it is whole."""
    with path.with_suffix(".part").open("wb") as file:
        _Pickler(file).dump(value)
    path.with_suffix(".part").replace(path)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
