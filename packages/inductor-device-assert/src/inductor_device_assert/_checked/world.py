"""The default group of `checked()`: the world, for the work that all of its ranks do.

A rank may also work alone, as rank 0 does when it evaluates or fits a probe. If it then asked the
others whether they had failed, it would wait for ever.
"""

from __future__ import annotations

import itertools
import time
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from .._runtime import ranks

PATIENCE = 10.0
"""For how many seconds a first step that has made no collective waits for the other ranks'."""

_meetings = (f"inductor_device_assert.meeting.{number}" for number in itertools.count())
"""Keys in the ranks' store. One that is set is of a meeting that is over."""
_is_shared: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
"""By optimizer, whether every rank has one that steps with it."""


class World:
    def __init__(self) -> None:
        self._at_entry = _collectives()
        self._at_step: int | None = None
        self._has_shared_a_step = False

    def group(self) -> Any:
        """It may be made after the block has begun, and destroyed before it ends."""
        return dist.group.WORLD if _has_others() else None

    def start_step(self) -> None:
        self._at_step = _collectives()

    def steps_together(self, optimizer: Any) -> bool:
        at_step, self._at_step = self._at_step, None
        if optimizer not in _is_shared:
            if ranks.is_joining(self.group()):  # A rank that has no inputs would never come.
                return True
            _is_shared[optimizer] = _all_arrive(must=at_step not in (None, _collectives()))
        self._has_shared_a_step |= _is_shared[optimizer]
        return _is_shared[optimizer]

    def leaves_together(self) -> bool:
        return self._has_shared_a_step or _collectives() != self._at_entry


def _has_others() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _collectives() -> int:
    """How many this rank has started, in the groups whose backends keep count."""
    groups: Any = dist.distributed_c10d._world.pg_map if _has_others() else ()
    counting = (group for group in groups if group.name() in ("gloo", "nccl", "xccl", "ucc"))
    return sum(group._get_sequence_number_for_group() for group in counting)


def _all_arrive(must: bool) -> bool:
    """The last rank to arrive or the first to give up decides, so that all get the same answer."""
    store: Any = dist.distributed_c10d._get_default_store()
    size = dist.get_world_size()
    verdict = next(key for key in _meetings if not store.check([key]))
    is_last = store.add(f"{verdict}.arrivals", 1) == size
    deadline = time.monotonic() + (store.timeout.total_seconds() if must else PATIENCE)
    while not (is_last or store.check([verdict])) and time.monotonic() < deadline:
        time.sleep(0.01)
    has_all = store.compare_set(verdict, "", "all" if is_last else "some") == b"all"
    if must and not has_all:
        raise RuntimeError(
            f"checked(): not all of the {size} ranks step an optimizer. "
            "Pass the process group of those that do as `group`."
        )
    return has_all
