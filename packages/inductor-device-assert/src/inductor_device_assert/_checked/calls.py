"""What is kept of a call so that it can run a second time: its arguments and torch's state.

A call is of a compiled graph, or inside `checked()` of an outermost module.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch._C import _functorch

from .._ir.place import Place
from .._runtime import threads
from . import seeds

_DEVICE_TYPES = ("cpu", "cuda")
_CPU = torch.device("cpu")
_MAX_GRADIENT = 1 << 20
"""A larger gradient of a result is not kept, and a second run makes one up."""


class _Thread(threading.local):
    call: Any = None
    """The outermost one in progress."""
    graph_call: Any = None
    is_rerunning = False


this_thread = _Thread()


@dataclass(frozen=True)
class Earlier:
    """Stands for an argument that an earlier call returned, and that need not be kept."""

    call: Recording
    number: int
    shape: torch.Size


class Recording:
    args: list[Any]
    root: nn.Module | None = None
    """The module from which paths start."""
    place = Place()
    """Where the call was made."""
    may_run_again = True
    _step: Any = None
    tested: Any = ()
    """Results that a graph inside it has tested already."""

    def __init__(self, random_on: list[torch.device]) -> None:
        self.gradients: dict[int, torch.Tensor | None] = {}
        """By the number of a result, what backward was given."""
        self.starts: dict[object, int] = {}
        """See `Seeds.starts`."""
        self.random: dict[torch.device, torch.Tensor] = {}
        if random_on and not threads.may_be_capturing():
            self.random = {device: seeds.generator(device).get_state() for device in random_on}
        self._is_inference = torch.is_inference_mode_enabled()
        self._autocast = None
        if torch._C._is_any_autocast_enabled():
            enabled = filter(torch.is_autocast_enabled, _DEVICE_TYPES)
            self._autocast = {kind: torch.get_autocast_dtype(kind) for kind in enabled}

    @property
    def step(self) -> Any:
        """Inside `checked()`, the `Step` that it belongs to, and that keeps it."""
        return self._step and self._step()

    @step.setter
    def step(self, step: object) -> None:
        self._step = step and weakref.ref(step)

    def run(self, args: list[Any]) -> list[Any]:
        """Run it op by op, and return its results."""
        raise NotImplementedError

    def locate(self) -> Place:
        """During `run`, where the current op was written."""
        raise NotImplementedError

    def names(self) -> list[str]:
        """What the user calls each of `args`."""
        raise NotImplementedError

    def obstacle(self) -> str | None:
        """Why it can't run again."""
        return None

    def renew(self) -> None:
        """A CUDA graph is about to replay it, on what its arguments hold now."""
        self.random = {device: seeds.generator(device).get_state() for device in devices_in_use()}

    def buffers(self) -> Iterable[torch.Tensor]:
        """Those that `run` may have assigned anew."""
        return ()

    def is_intact(self) -> bool:
        """Whether its arguments are known to be as they were."""
        return True

    def note_seeds(self, counts: dict[torch.device, int]) -> None:
        if not threads.may_be_capturing():
            self.starts.update((seeds.position(device), count) for device, count in counts.items())

    def note_gradient(self, number: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            is_batched = _functorch.is_legacy_batchedtensor(gradient)
            is_kept = gradient.numel() <= _MAX_GRADIENT and not (
                is_batched or gradient.requires_grad
            )
            self.gradients[number] = gradient.detach() if is_kept else None

    @contextmanager
    def as_it_was(self, needs_gradient: bool) -> Iterator[None]:
        for device, state in self.random.items():
            seeds.generator(device).set_state(state)
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._is_inference))
            stack.enter_context(torch.set_grad_enabled(needs_gradient))
            for kind in _DEVICE_TYPES[: 1 + torch.cuda.is_initialized()]:
                dtype = (self._autocast or {}).get(kind)
                stack.enter_context(torch.autocast(kind, dtype, dtype is not None, False))
            yield


def devices_in_use() -> list[torch.device]:
    if not torch.cuda.is_initialized():
        return [_CPU]
    return [_CPU, torch.device("cuda", torch._C._cuda_getDevice())]
