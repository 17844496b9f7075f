"""What each source of error would cost the output by itself, to first order, all in one run.

An error `e` at some value moves the output by `J e`. For a random vector `v` of signs, the square
of `v · J e` is on average that of the length of `J e`. One backward pass gives `v · J` at every
value. The samples of a batch are independent, so each is a draw of its own.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch

from .._judge.distance import signal
from .layers import Source
from .simulation import Errors, Simulation

Costs = defaultdict[tuple[Source, str], float]
_DRAWS, _MOST_PASSES = 32, 8
"""32 draws are right to about 1 dB."""


def floats(outputs: Sequence[Any]) -> list[torch.Tensor]:
    return [x for x in outputs if torch.is_tensor(x) and x.is_floating_point() and x.numel()]


class _Tap(torch.autograd.Function):
    """The identity, which shows its gradient. `anchor` is what makes autograd come here."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, anchor: torch.Tensor, see: Any) -> torch.Tensor:
        ctx.see = see
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        ctx.see(gradient)
        return gradient, None, None


@torch.inference_mode(False)
@torch.enable_grad()
def estimate(
    simulation: Simulation, sources: Collection[Source], batches: list[list[Any]]
) -> tuple[Costs, list[list[Any]]]:
    """The squared relative errors by source and kind, and the float outputs of each batch.

    A source that no gradient reaches has no entry.
    """
    costs: Costs = defaultdict(float)
    generator, expected = torch.Generator().manual_seed(0), []
    for inputs in batches:
        outputs = _add_batch(simulation, sources, inputs, len(batches), generator, costs)
        expected.append([x.detach() if torch.is_tensor(x) else x for x in outputs])
    return costs, expected


def _add_batch(
    simulation: Simulation,
    sources: Collection[Source],
    inputs: list[Any],
    batches: int,
    generator: torch.Generator,
    costs: Costs,
) -> list[Any]:
    anchor = torch.zeros((), requires_grad=True)

    def visit(source: Source, x: torch.Tensor, errors: Errors) -> torch.Tensor:
        def see(gradient: torch.Tensor) -> None:
            draws = samples if x_rows % samples == 0 else 1
            for kind, error in errors.items():
                moves = (gradient.float() * error).reshape(draws, -1).nansum(1).double()
                costs[source, kind] += moves.square().sum().item() / (passes * batches)

        x_rows = len(x) if x.ndim else 1
        return _Tap.apply(x, anchor, see) if x.numel() and x.is_floating_point() else x

    outputs = simulation.run(inputs, sources, visit)
    ends = [x for x in floats(outputs) if x.requires_grad]
    samples = math.gcd(*(len(x) if x.ndim else 1 for x in ends)) or 1
    passes = min(math.ceil(_DRAWS / (samples * batches)), _MOST_PASSES)
    for _ in range(passes if ends else 0):
        signs = [torch.randint(2, x.shape, generator=generator).to(x) * 2 - 1 for x in ends]
        probes = [v / (signal(x.detach().float()) or 1) for v, x in zip(signs, ends, strict=True)]
        torch.autograd.grad(ends, anchor, probes, retain_graph=True, allow_unused=True)
    return outputs
