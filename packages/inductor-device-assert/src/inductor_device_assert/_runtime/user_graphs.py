"""CUDA graphs that the user captures. A replay runs no Python of ours, so its hook stands in.

Each checked graph in a capture gets a ring of its own. Before a replay inside `deferred()`, the
rings are bound to the block's status. Outside, they are bound to none, and a failure traps.
"""

from __future__ import annotations

import threading
import warnings
from typing import Any

import torch

from .._install.patches import Function
from . import threads
from .deferred_block import Block, current_block
from .failure import Call, Explain
from .layout import FAILURE, STATUS
from .ring import Ring, Rings, in_use

_CAPTURE = "device_asserts"


class Capture:
    """What has been captured into one CUDA graph."""

    def __init__(self) -> None:
        self.rings: dict[Rings, Ring] = {}
        self.calls: list[tuple[Ring, Explain | None, Call | None]] = []
        """Those whose errors depend on the call."""
        self.trapping: set[Ring] = set()
        """Those that are never bound, as a write that can't be skipped follows their checks."""
        self.waits_first = False
        """Whether it holds work that an earlier failure in the block would not stop."""
        self.has_optimizer = False
        self.has_checked_step = False
        """Whether a fused optimizer follows a check."""
        self.step: Any = None
        """If it was captured inside `checked()`, what that knows of its training step."""
        self.warning: str | None = None

    def record(
        self, rings: Rings, explain: Explain | None, call: Call | None
    ) -> torch.Tensor | None:
        """The record for a call. There is none for a graph that has never run."""
        if rings not in self.rings:
            if rings.spare is None:
                return None
            self.rings[rings], rings.spare = rings.spare, None
        if rings.layout.needs_call:
            self.calls.append((self.rings[rings], explain, call))
        return self.rings[rings].records[0]

    @property
    def checked(self) -> list[Ring]:
        return [ring for ring in self.rings.values() if ring.layout.sites]

    def add_unprotected(self, what: str, writes: bool) -> None:
        """The next work can't be skipped or made harmless on the device."""
        self.waits_first = True
        if self.checked:
            self.warning = f"a failure may end the CUDA context, as a check is followed by {what}"
        if writes:
            self.trapping.update(self.checked)

    def failed(self) -> torch.Tensor | None:
        """Computes, on each replay, whether a check that has been captured so far has failed."""
        keys = [ring.records[0][FAILURE] for ring in self.checked]
        return torch.stack(keys).any() if keys else None

    def found_inf(self) -> torch.Tensor | None:
        """For a fused optimizer, which a failure from before the replay must stop too."""
        if (failed := self.failed()) is None:
            self.waits_first = True
            return None
        self.has_checked_step = True
        return failed.logical_or(self.checked[0].records[0][STATUS]).float()

    def before_replay(self, block: Block | None) -> None:
        if block is None:
            for ring in self.rings.values():
                if ring.status is not None:
                    ring.bind(None)
            return
        if self.has_checked_step and block.group is not None and not self.trapping:
            self.add_unprotected("an optimizer step that the other ranks can't stop", writes=True)
        if self.warning:
            warnings.warn(f"deferred() can't protect this CUDA graph: {self.warning}", stacklevel=4)
            self.warning = None
        if self.has_optimizer and self.waits_first:
            block.raise_if_failed()
        elif self.waits_first:
            block.settle()
        for rings, ring in self.rings.items():
            stream = rings.current_stream()
            status = block.status_for(rings.device, stream)
            block.raise_if_posted(status)
            if ring.status is not (wanted := None if ring in self.trapping else status):
                ring.bind(wanted)
            status.rings[ring] = status.streams[stream] if rings.layout.sites else None
        # ATen can't follow an address, so `found_inf` reads a copy, in a word that is not in use.
        if self.has_checked_step and (bound := (first := self.checked[0]).status) is not None:
            first.records[0][STATUS].copy_(bound.words[STATUS])
        for ring, explain, call in self.calls:
            if ring.status is not None:
                ring.remember(explain, call)


open_captures: dict[int, Capture] = {}
"""By thread."""


def current_capture() -> Capture | None:
    """For a stream that is capturing. Backward is captured from a thread of autograd's."""
    captures = open_captures.copy()
    return captures.get(threading.get_ident()) or next(reversed(captures.values()), None)


@threads.untraced
def capture_begin(original: Function, graph: Any, *args: object, **kwargs: object) -> None:
    for rings in list(in_use):
        if rings.spare is None and rings.device.index == torch.cuda.current_device():
            rings.spare = Ring(rings.layout, rings.device, None)
    original(graph, *args, **kwargs)
    open_captures[threading.get_ident()] = vars(graph)[_CAPTURE] = Capture()


@threads.untraced
def capture_end(original: Function, graph: Any) -> None:
    capture = open_captures.pop(threading.get_ident(), None)
    if capture and not (capture.rings or capture.waits_first or capture.has_optimizer):
        vars(graph).pop(_CAPTURE, None)
    original(graph)


@threads.untraced
def replay(original: Function, graph: Any) -> None:
    if (capture := graph.__dict__.get(_CAPTURE)) is None:
        return original(graph)
    block = current_block()

    def launch() -> None:
        capture.before_replay(block)
        original(graph)

    if capture.step and block and block.listener:
        return block.listener.replay_step(capture.step, launch)
    return launch()
