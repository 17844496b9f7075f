"""A *step* is all between two optimizer steps. It is kept until it is known to have passed."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._foreach_utils import _group_tensors_by_device_and_dtype
from torch.utils.weak import WeakIdKeyDictionary

from .._ir.site import Site
from .._runtime import threads
from .._runtime.failure import Failure
from . import modules, saving
from .buffers import Snapshot
from .calls import Earlier, Recording
from .cause import Cause, Index
from .diagnosis import diagnose, error_for
from .floats import is_inexact
from .range_check import require, require_finite
from .rules import Range

_MAX_CALLS, _MAX_CALLS_AT_FIRST = 256, 16
"""How many of a step's last calls can run again. At first there may be no optimizer at all."""


class Step:
    def __init__(
        self, number: int, root: nn.Module | None, save_to: Path | None, is_first: bool = False
    ) -> None:
        self.number, self.root, self._save_to = number, root, save_to
        self.has_started = False
        """Whether it has had a call that needs a gradient."""
        self.is_scaled = False
        self.optimizer: int | None = None
        """The id of the one that has ended it."""
        self._started = self._finished = 0
        self.calls: deque[Recording] = deque(maxlen=_MAX_CALLS_AT_FIRST if is_first else _MAX_CALLS)
        """Those that backward has reached."""
        self.leaves: dict[int, weakref.ref[torch.Tensor]] = {}
        """The calls' arguments that get a gradient."""
        self._forward: deque[weakref.ref[Recording]] = deque(maxlen=_MAX_CALLS)
        self._results = WeakIdKeyDictionary()
        self._buffers: dict[nn.Module, Snapshot] = {}

    def add(self, call: Recording) -> None:
        """Before a call that needs a gradient. An earlier one's result can be computed again."""
        self.has_started = True
        self._started += 1
        self._forward.append(weakref.ref(call))
        for position, x in enumerate(call.args):
            if getattr(x, "grad_fn", None) is None:
                continue
            base = x if x in self._results or x._base is None else x._base
            is_whole = base is x or (x.is_contiguous() and x.numel() == base.numel())
            if is_whole and (found := self._results.get(base)) and found[2] == x._version:
                call.args[position] = Earlier(found[0](), found[1], x.shape)
            else:  # Its graph is not needed, and may lead back to the call.
                call.args[position] = x.detach().requires_grad_()

    def returned(self, call: Recording, results: list[Any]) -> None:
        for number, x in enumerate(results):
            if getattr(x, "grad_fn", None) is not None:
                self._results[x] = weakref.ref(call), number, x._version
                x.register_hook(partial(_reached, weakref.ref(self), [call], number))

    def last_calls(self) -> list[Recording]:
        """Those whose results no other call was given."""
        calls = [call for ref in self._forward if (call := ref()) is not None]
        earlier = {x.call for call in calls for x in call.args if isinstance(x, Earlier)}
        return [call for call in calls if call not in earlier]

    def keep_buffers(self, module: nn.Module, anew: bool) -> None:
        """Before a call. Until `call_ended`, a change to a buffer is the call's."""
        outdated = [owner for owner, snapshot in self._buffers.items() if snapshot.is_outdated]
        for owner in dict.fromkeys([*outdated, module]):
            if anew or owner in outdated or owner not in self._buffers:
                self._buffers.pop(owner, None)
                self._buffers[owner] = Snapshot(modules.facts(owner).buffers, self.has_started)
        self.call_started()

    def call_started(self) -> None:
        for snapshot in self._buffers.values():
            snapshot.call_started()

    @threads.untraced
    def call_ended(self) -> None:
        for snapshot in self._buffers.values():
            snapshot.call_ended()

    def restore_buffers(self) -> None:
        for snapshot in reversed(self._buffers.values()):
            snapshot.restore()

    def test_buffers(self) -> None:
        """After a call that got no backward pass, whose NaN would not show in the gradients."""
        for snapshot in self._buffers.values() if self._started > self._finished else ():
            largest = [x.max().float() for x in snapshot.floats()]
            for device in {x.device for x in largest}:
                stacked = torch.stack([x for x in largest if x.device == device])
                limits = Range(stacked, -math.inf, math.inf, 0.0)
                require(limits, partial(self._forward_error, "a buffer holds a NaN"))

    def test_gradients(self, weights: Iterable[torch.Tensor]) -> None:
        owners, gradients = [], []
        for weight in weights:
            if (x := weight.grad) is not None:
                owners.append(weight)
                gradients.append(x if type(x) is torch.Tensor and not x.is_sparse else _plain(x))
        groups: Any = gradients and _group_tensors_by_device_and_dtype([gradients], True)  # type: ignore[list-item]
        for (_, dtype), ((group,), numbers) in groups.items() if groups else ():
            make_error = partial(self._gradient_error, owners, numbers)
            require_finite(list(map(_plain, group)) if dtype.is_complex else group, make_error)

    def test_loss(self, loss: torch.Tensor) -> None:
        """Under a `GradScaler`, whose scale has no part in this."""
        require(
            Range(_plain(loss.detach()), -math.inf, math.inf, 0.0),
            partial(self._forward_error, "the loss is a NaN"),
        )

    def _gradient_error(self, weights: Any, numbers: Any, index: Index, _: object) -> BaseException:
        calls, weight = self.last_calls(), weights[numbers[index[0]]]
        roots = (root for root in (self.root, *(call.root for call in calls)) if root is not None)
        named = (pair for root in roots for pair in root.named_parameters())
        name = next((f"`{name}`" for name, x in named if x is weight), "a weight")
        return self._error(f"the gradient of {name} is not finite", calls, in_backward=True)

    def _forward_error(self, message: str, *_: object) -> BaseException:
        return self._error(message, self.last_calls(), in_backward=False)

    def _error(self, message: str, calls: list[Recording], in_backward: bool) -> BaseException:
        found = diagnose(calls, in_backward, counts_infinity=False)
        call = found.call if isinstance(found, Cause) else calls[-1] if calls else None
        site = Site((message,), call.place) if call else Site((message,))
        return self.failed(error_for(Failure(site), found), found, call)

    def failed(self, error: BaseException, found: object, call: Recording | None) -> BaseException:
        """Complete the error of one of this step's failures."""
        self.restore_buffers()
        vars(error)["step"], note = self.number, f"  in step {self.number}"
        if self._save_to is not None:
            cause = found if isinstance(found, Cause) else None
            note += saving.save(self._save_to, self.number, error, cause, call)
        error.add_note(note)
        return error


def _reached(step: Any, call: list[Recording], number: int, gradient: torch.Tensor | None) -> None:
    """The hook lets go of the call, so that a loss that is kept does not keep the batch."""
    if call and (current := step()) is not None:
        call[0].note_gradient(number, gradient)
        if call[0] not in current.calls:
            current.calls.append(call[0])
            current._finished += 1
    call.clear()


def _plain(x: torch.Tensor) -> torch.Tensor:
    x = getattr(x, "_local_tensor", x)
    x = x._values() if x.is_sparse else x
    return torch.view_as_real(x.resolve_conj()) if is_inexact(x) and x.is_complex() else x
