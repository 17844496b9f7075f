"""Have every rank of a process group raise the same error."""

from __future__ import annotations

import pickle
from typing import Any

import torch
import torch.distributed as dist

from .._error import DeviceAssertionError
from .._install.patches import Function

_joins: list[Any] = []
"""The `Join` contexts that this rank is in. Other ranks may have run out of inputs there."""


def _backends(group: dist.ProcessGroup) -> dict[str, str]:
    """By type of device."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def agrees_on(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether the group can reduce a tensor on the device with no wait. gloo goes by the host."""
    return not is_joining(group) and _backends(group).get(device.type, "gloo") != "gloo"


def agree(
    error: BaseException | None, group: dist.ProcessGroup, used: torch.device | None
) -> BaseException | None:
    """The error of the lowest rank that has one. If none has, this is one one-word all-reduce.

    `used` is a device on which this rank has run checks.
    """
    if is_joining(group):
        # A rank that has run out waits for a count of those that have not. This is no count.
        dist.all_reduce(torch.full((1,), -1.0, device=_joins[-1]._device), group=group)
    return _agree(error, group, used)


def _agree(
    error: BaseException | None, group: dist.ProcessGroup, used: torch.device | None
) -> BaseException | None:
    device: torch.device | None = torch.device("cpu")
    if "cpu" not in _backends(group):
        device = group.bound_device_id or used or torch.accelerator.current_accelerator()
    rank, nobody = dist.get_rank(), dist.get_world_size()
    # A NaN reaches every rank's gradients, but only one rank can find where it began.
    own = rank if error is None or vars(error).pop("has_cause", True) else nobody + rank
    lowest = torch.tensor(2 * nobody if error is None else own, device=device)
    dist.all_reduce(lowest, dist.ReduceOp.MIN, group)
    if (source := int(lowest)) == 2 * nobody:
        return None
    source %= nobody
    message = [_portable(error) if error is not None and rank == source else None]
    dist.broadcast_object_list(message, source, group, device)
    return error if rank == source else message[0]


def is_joining(group: dist.ProcessGroup | None) -> bool:
    return bool(_joins) and _joins[-1]._enable and _joins[-1]._process_group is group


def enter_join(original: Function, join: object) -> Any:
    _joins.append(join)
    return original(join)


def leave_join(original: Function, join: object, *error: object) -> Any:
    try:
        return original(join, *error)
    finally:
        _joins[:] = [other for other in _joins if other is not join]


def count_not_joined(original: Function, join: Any) -> Any:
    """A rank that has run out of inputs takes part in the others' agreements, with no error."""
    while (count := original(join)) < 0:
        _agree(None, join._process_group, join._device)
    return count


def _portable(error: BaseException) -> BaseException:
    """An exception whose class has a constructor of its own may not come back from a pickle."""
    try:
        copy = pickle.loads(pickle.dumps(error))
        if str(copy) == str(error):
            return copy
    except Exception:
        pass
    plain = DeviceAssertionError(str(error))
    shared = ("filename", "lineno", "module", "annotation", "index", "rank", "step", "__notes__")
    vars(plain).update((name, vars(error)[name]) for name in shared if name in vars(error))
    return plain
