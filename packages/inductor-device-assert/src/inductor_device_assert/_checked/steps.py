"""A *step* is all between two optimizer steps. It is kept until it is known to have passed."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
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
from .buffers import History, Snapshot
from .calls import Earlier, Recording
from .cause import Cause, Index
from .diagnosis import diagnose, error_for
from .floats import is_inexact
from .range_check import require, require_finite
from .rules import Range

_MAX_CALLS, _MAX_CALLS_AT_FIRST = 256, 16
"""How many of a step's last calls can run again. At first there may be no optimizer at all."""
_gradient_of, _layout_of, _STRIDED = attrgetter("grad"), attrgetter("layout"), {torch.strided}


class Step:
    def __init__(
        self,
        number: int,
        root: nn.Module | None,
        save_to: Path | None,
        histories: weakref.WeakKeyDictionary[nn.Module, History],
        is_first: bool = False,
    ) -> None:
        self.number, self.root, self._save_to, self._histories = number, root, save_to, histories
        self.has_started = False
        """Whether it has had a call that needs a gradient."""
        self.is_scaled = False
        self.optimizer: int | None = None
        """The id of the one that has ended it."""
        self.calls: deque[Recording] = deque(maxlen=_MAX_CALLS_AT_FIRST if is_first else _MAX_CALLS)
        """Those that backward has reached."""
        self.leaves: dict[int, weakref.ref[torch.Tensor]] = {}
        """The calls' arguments that get a gradient."""
        self._forward: deque[weakref.ref[Recording]] = deque(maxlen=_MAX_CALLS)
        self._results = WeakIdKeyDictionary()
        self._buffers: dict[object, Snapshot] = {}
        if is_first and root is not None and not threads.may_be_capturing():
            self._snapshot(root, root.training and torch.is_grad_enabled()).end()

    def add(self, call: Recording) -> None:
        """Before a call that needs a gradient. An earlier one's result can be computed again."""
        self.has_started = True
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

    def keep_buffers(self, module: nn.Module | None) -> None:
        """Before a call of the module. Code around the call may write the root's buffers too."""
        self.call_started()
        root = self.root
        is_inside = root is not None and id(module) in modules.facts(root).paths
        for owner in (root, None if is_inside else module):
            key = owner, self.has_started
            if owner is not None and not (self.has_started and key in self._buffers):
                self._buffers.pop(key, None)
                self._buffers[key] = self._snapshot(owner, self.has_started)

    def _snapshot(self, owner: nn.Module, trains: bool) -> Snapshot:
        history = self._histories.get(owner) or self._histories.setdefault(owner, History())
        return Snapshot(modules.facts(owner).with_buffers(), history, trains)

    def renew(self, number: int) -> None:
        """For a step that a CUDA graph has captured, before a replay."""
        self.number, self._buffers = number, {}
        for call in self.calls:
            call.renew()
            self.keep_buffers(getattr(call, "module", None))

    def call_started(self) -> None:
        for snapshot in self._buffers.values():
            snapshot.call_started()

    @threads.untraced
    def call_ended(self) -> None:
        for snapshot in self._buffers.values():
            snapshot.call_ended()

    def end(self) -> None:
        """Precedes `test` and `restore_buffers_if`."""
        if threads.may_be_capturing():  # Each replay takes its own copies.
            self._buffers = {}
        for snapshot in self._buffers.values():
            snapshot.end()

    def restore_buffers(self) -> None:
        for snapshot in self._buffers.values():
            snapshot.keep_other_writes()
        for snapshot in reversed(self._buffers.values()):
            snapshot.restore()

    @contextmanager
    def with_first_buffers(self) -> Iterator[None]:
        """For a second run, whose own writes are undone too."""
        self.restore_buffers()
        self.call_started()
        try:
            yield
        finally:
            self.restore_buffers()
            self.call_ended()

    def restore_buffers_if(self, flag: torch.Tensor) -> None:
        for snapshot in reversed(self._buffers.values()):
            snapshot.restore_if(flag)

    def test(self, weights: list[torch.Tensor]) -> None:
        """The weights' gradients, and the buffers, whose NaN need not reach those."""
        owners: list[Any] = [] if self.is_scaled else weights
        tensors: list[Any] = list(map(_gradient_of, owners))
        # This runs on the host in each step, so the usual case has no loop in Python.
        if set(map(type, tensors)) - {torch.Tensor} or set(map(_layout_of, tensors)) - _STRIDED:
            owners = [weight for weight in owners if weight.grad is not None]
            tensors = [_plain(weight.grad) for weight in owners]
        tensors += (x for snapshot in self._buffers.values() for x in snapshot.new_nans())
        groups: Any = _group_tensors_by_device_and_dtype([tensors], True) if tensors else {}
        for (_, dtype), ((group,), numbers) in groups.items():
            make_error = partial(self._error_of, owners, numbers)
            require_finite(list(map(_plain, group)) if dtype.is_complex else group, make_error)

    def test_loss(self, loss: torch.Tensor) -> None:
        """Under a `GradScaler`, whose scale has no part in this."""
        require(
            Range(_plain(loss.detach()), -math.inf, math.inf, 0.0),
            partial(self._forward_error, "the loss is a NaN"),
        )

    def _error_of(self, weights: Any, numbers: Any, index: Index, _: object) -> BaseException:
        if numbers[index[0]] >= len(weights):
            return self._forward_error("a buffer holds a NaN")
        calls, weight = self.last_calls(), weights[numbers[index[0]]]
        roots = (root for root in (self.root, *(call.root for call in calls)) if root is not None)
        named = (pair for root in roots for pair in root.named_parameters())
        name = next((f"`{name}`" for name, x in named if x is weight), "a weight")
        return self._error(f"the gradient of {name} is not finite", calls, in_backward=True)

    def _forward_error(self, message: str, *_: object) -> BaseException:
        return self._error(message, self.last_calls(), in_backward=False)

    def _error(self, message: str, calls: list[Recording], in_backward: bool) -> BaseException:
        found = diagnose(calls, in_backward, counts_infinity=False, may_be_later=not in_backward)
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
    call.clear()


def _plain(x: torch.Tensor) -> torch.Tensor:
    x = getattr(x, "_local_tensor", x)
    x = x._values() if x.is_sparse else x if x.layout is torch.strided else x.values()
    return torch.view_as_real(x.resolve_conj()) if is_inexact(x) and x.is_complex() else x
