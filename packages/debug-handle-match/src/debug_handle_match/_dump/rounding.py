"""Excuse the error that comes of rounding to integers in another way than the reference does.

An integer kernel rounds a borderline value either way, and each later layer in the same delegate
spreads that. With dynamic quantization, it may choose its own scales: XNNPACK has one for each row.
So the reference runs again with noise before each quantization, which shows how far that can go.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node

from .._graph import ops
from .._graph.model import Model
from .._judge import indices
from .._judge.distance import difference, finite, norm, numbers
from .._judge.judge import Verdict
from .._judge.replay import Failure, Jitter, replay
from .._whole.state import copies

_TRIALS = 16
#: The most noise, in quantization steps: where the kernel got the very value that we have, where it
#: computed the value with integers, and where it may have chosen the scale.
_TIES, _STATIC, _DYNAMIC = 1 / 1024, 1 / 4, 1 / 2
#: How many times the noise's standard deviation one element may be off, and a large tensor in all.
_EACH, _OVERALL = 6, 2


def acquit(model: Model, verdicts: Mapping[Node, Verdict], known: Mapping[Node, Any]) -> None:
    """Clear each wrong verdict that the quantizations among its own ops explain."""
    suspects = {
        node: verdict
        for node, verdict in verdicts.items()
        if verdict.share_wrong and node in known and any(map(_rounds, verdict.nodes))
    }
    steps = _noise(model, {n for v in suspects.values() for n in v.nodes if _rounds(n)}, known)
    plain = {node: copies(rest) for node, *rest in replay(model, suspects, known)}

    def gap(node: Node, value: Any) -> torch.Tensor:
        want, indexed = plain[node]
        if indexed is not None:
            value, want = (indices.pick(node, indexed, x) for x in (value, want))
        return difference(numbers(value), numbers(want))

    power: dict[Node, torch.Tensor] = {}
    for jitter in _trials(model, steps) if suspects else ():
        for node, ours, _ in replay(model, suspects, known, jitter):
            if not isinstance(ours, Failure) and numbers(ours).shape == numbers(known[node]).shape:
                power[node] = finite(gap(node, ours)).square() / _TRIALS + power.get(node, 0)
    for node, noise in power.items():
        error = gap(node, known[node])
        limit = (_OVERALL + _EACH / math.sqrt(noise.numel())) * noise.sum().sqrt()
        if norm(error) <= limit and (error <= _EACH * _pooled(noise).sqrt()).all():
            verdict = verdicts[node]
            verdict.wrong, verdict.share_wrong, verdict.operands = False, 0.0, None
            verdict.detail = "rounding to integers explains the error"


def notes(verdicts: Mapping[Node, Verdict]) -> list[str]:
    """A warning if so much has been excused that a fault could hide in it."""
    excused = (v for v in verdicts.values() if not v.wrong and any(map(_rounds, v.nodes)))
    most = max((verdict.own_error for verdict in excused), default=0)
    note = (
        f"Rounding to integers explains an error of {most:.0%} in one row, so a fault could hide"
        " there. To see each layer, lower with XnnpackPartitioner(per_op_mode=True) or the like."
    )
    return [note] if most > 0.05 else []


def _noise(model: Model, nodes: set[Node], known: Mapping[Node, Any]) -> dict[Node, torch.Tensor]:
    """The most noise to add before each quantization."""
    computed = {scale for node in nodes if isinstance(scale := _scale(node), Node)}
    scales = {node: value for node, value, _ in replay(model, computed, known)}
    found = {}
    for node in nodes:
        scale, read = _scale(node), node.all_input_nodes[0]
        is_shown = read in known or read.op == "placeholder"
        is_chosen = scale in scales and scale not in known and scale.op != "placeholder"
        size = _DYNAMIC if is_chosen else _TIES if is_shown else _STATIC
        found[node] = torch.as_tensor(scales.get(scale, scale)) * size
    return found


def _trials(model: Model, steps: Mapping[Node, torch.Tensor]) -> Iterator[Jitter]:
    """They come in pairs with opposite signs, so one of the two moves a borderline value."""
    for trial in range(_TRIALS):

        def jitter(node: Node, read: Node, value: torch.Tensor, trial: int = trial) -> torch.Tensor:
            if node not in steps or read is not node.args[0]:
                return value
            step, rows = steps[node], value.shape[:-1]
            step = step.reshape(*rows, 1) if step.numel() == rows.numel() else step.max()
            generator = torch.Generator().manual_seed(model.order[node] * _TRIALS + trial // 2)
            noise = (torch.rand(value.shape, generator=generator) * 2 - 1) * (-1) ** trial
            return torch.empty_like(value).copy_(value + noise * step)

        yield jitter


def _pooled(power: torch.Tensor) -> torch.Tensor:
    """A few trials can leave an element still by chance. Its channel or row tells what is usual."""
    pooled = power.maximum(power.mean())
    for dim in range(power.dim() if power.dim() > 1 else 0):
        others = [other for other in range(power.dim()) if other != dim]
        pooled = pooled.maximum(power.mean(others, keepdim=True))
    return pooled


def _rounds(node: Node) -> bool:
    return ops.name(node).startswith("quantize_") and _scale(node) is not None


def _scale(node: Node) -> Any:
    given = ops.arguments(node)
    return given.get("scale", given.get("scales"))
