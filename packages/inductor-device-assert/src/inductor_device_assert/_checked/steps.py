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
from torch.utils.weak import WeakIdKeyDictionary

from .._ir.site import Site
from .._runtime.failure import Failure
from . import saving
from .calls import Earlier, Recording
from .cause import Cause, Index
from .diagnosis import diagnose, error_for
from .floats import is_inexact
from .range_check import require
from .rules import Range

_MAX_CALLS = 256
"""Of a step with more calls than this, only the last can run again."""
_MAX_BUFFER = 1 << 16
"""Larger buffers are masks, tables and caches, which are not copied."""


class Step:
    def __init__(self, number: int, root: nn.Module | None, save_to: Path | None) -> None:
        self.number, self.root, self._save_to = number, root, save_to
        self.has_started = False
        """Whether it has had a call that needs a gradient."""
        self.is_scaled = False
        self.calls: deque[Recording] = deque(maxlen=_MAX_CALLS)
        """Those that backward has reached."""
        self.leaves: dict[int, weakref.ref[torch.Tensor]] = {}
        """The calls' arguments that get a gradient."""
        self._forward: deque[weakref.ref[Recording]] = deque(maxlen=_MAX_CALLS)
        self._results = WeakIdKeyDictionary()
        self._buffers: dict[nn.Module, list[tuple[list[torch.Tensor], torch.Tensor]]] = {}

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

    def keep_buffers(self, module: nn.Module, slots: list[tuple[dict[str, Any], str]]) -> None:
        if module not in self._buffers:
            groups: dict[object, list[torch.Tensor]] = {}
            for buffers, name in slots:
                if type(x := buffers.get(name)) is torch.Tensor and 0 < x.numel() <= _MAX_BUFFER:
                    groups.setdefault((x.dtype, x.get_device(), x.ndim == 0), []).append(x)
            with torch.no_grad():
                self._buffers[module] = [(group, _joined(group)) for group in groups.values()]

    def restore_buffers(self) -> None:
        with torch.inference_mode():
            for group, joined in (pair for pairs in self._buffers.values() for pair in pairs):
                for x, old in zip(group, joined.split([x.numel() for x in group]), strict=True):
                    if not torch.equal(x, old := old.view(x.shape)):
                        x.data.copy_(old)

    def test_gradients(self, weights: Iterable[torch.Tensor]) -> None:
        groups: dict[object, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for weight in weights:
            if (gradient := weight.grad) is not None:
                if (
                    type(gradient) is not torch.Tensor
                    or gradient.is_sparse
                    or gradient.is_complex()
                ):
                    gradient = _plain(gradient)
                groups.setdefault((gradient.device, gradient.dtype), []).append((weight, gradient))
        for pairs in groups.values():
            owners, gradients = zip(*pairs, strict=True)
            # Only a NaN or an infinity can make a sum this wide anything but finite.
            wide = torch.float64 if gradients[0].dtype == torch.float64 else torch.float32
            if gradients[0].is_cuda:
                sums = list(torch._foreach_norm(gradients, 1, wide))
            else:
                sums = [gradient.sum(dtype=wide) for gradient in gradients]
            total = torch.stack(sums)
            require(Range(total - total, 0.0, 0.0, 0.0), partial(self._gradient_error, owners))

    def test_loss(self, loss: torch.Tensor) -> None:
        """Under a `GradScaler`, whose scale has no part in this."""
        require(Range(_plain(loss.detach()), -math.inf, math.inf, 0.0), self._loss_error)

    def _gradient_error(self, weights: Any, index: Index, _: object) -> BaseException:
        calls = self.last_calls()
        roots = (root for root in (self.root, *(call.root for call in calls)) if root is not None)
        named = (pair for root in roots for pair in root.named_parameters())
        name = next((f"`{name}`" for name, x in named if x is weights[index[0]]), "a weight")
        return self._error(f"the gradient of {name} is not finite", calls, in_backward=True)

    def _loss_error(self, *_: object) -> BaseException:
        return self._error("the loss is a NaN", self.last_calls(), in_backward=False)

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
    call.clear()


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    if tensors[0].ndim == 0:
        return torch.stack(tensors)
    return torch.cat([x if x.ndim == 1 else x.flatten() for x in tensors])


def _plain(x: torch.Tensor) -> torch.Tensor:
    x = getattr(x, "_local_tensor", x)
    x = x._values() if x.is_sparse else x
    return torch.view_as_real(x.resolve_conj()) if is_inexact(x) and x.is_complex() else x
