"""Each rank checks its own part of a DTensor, so that a check needs no communication."""

from __future__ import annotations

from typing import Any

import torch


def is_sharded(tensor: object) -> bool:
    return type(tensor) is not torch.Tensor and hasattr(tensor, "placements")


def local_parts(condition: Any, *values: Any) -> list[torch.Tensor]:
    """This rank's elements of a condition, and of its values."""
    if not is_sharded(condition):
        return [condition, *values]
    mesh, placements = condition.device_mesh, condition.placements
    parts = [condition.to_local()]
    for value in values:
        if not is_sharded(value):
            value = type(condition).from_local(value, mesh)
        parts.append(value.redistribute(mesh, placements).to_local())
    return parts
