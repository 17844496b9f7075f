"""Fork a process in which torch has been at work."""

import ctypes
import faulthandler
import os
import signal
import sys
import warnings
from collections.abc import Callable

import torch

from ._hooks import compiler, programs

_PR_SET_PDEATHSIG, _OMP_PAUSE_HARD = 1, 2


def can_fork() -> bool:
    """CUDA does not survive a fork, and Dynamo touches it even for a model on the CPU."""
    is_glibc = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "_Fork")
    return is_glibc and not torch.accelerator.is_available()


class Fork:
    """A child that runs `work`, with the `poll` and `kill` of a `Popen`."""

    def __init__(self, work: Callable[[], object], *, autograd: bool = False) -> None:
        # GNU OpenMP would wait in the child for threads that only the parent has.
        ctypes.CDLL(programs.LIBRARY).omp_pause_resource_all(_OMP_PAUSE_HARD)
        is_refused = autograd and Fork(_backward).poll(0)
        self._status: int | None = None
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._pid = _fork_without_handlers() if is_refused else os.fork()
        if self._pid:
            return
        try:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            faulthandler.disable()
            compiler.forget_threads()
            work()
            os._exit(0)
        finally:
            os._exit(1)

    def poll(self, flags: int = getattr(os, "WNOHANG", 0)) -> int | None:
        if self._status is None and (ended := os.waitpid(self._pid, flags))[0]:
            self._status = os.waitstatus_to_exitcode(ended[1])
        return self._status

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self._pid, signal.SIGKILL)
            self.poll(0)


def _backward() -> None:
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), requires_grad=True).sum().backward()


def _fork_without_handlers() -> int:
    """Fork, but don't let autograd know.

    Once it has started a thread for a device, it refuses to work in any child. Tracing on fake
    tensors starts one even where there is no device, and the CPU's backward pass does not use it.
    The ordinary fork just before this one has let other libraries stop their threads.
    """
    ctypes.pythonapi.PyOS_BeforeFork()
    pid = ctypes.PyDLL(None, use_errno=True)._Fork()
    (ctypes.pythonapi.PyOS_AfterFork_Parent if pid else ctypes.pythonapi.PyOS_AfterFork_Child)()
    if pid < 0:
        raise OSError(ctypes.get_errno(), "can't fork")
    return pid
