"""A compiled model gets a bad batch, says which line objects, and carries on."""

from __future__ import annotations

import traceback

import torch
from torch import nn


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = nn.functional.silu(self.up(x))
        assert h.isfinite().all(), "bad activation"
        return x + self.down(h)


class Classifier(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.layers = nn.Sequential(Mlp(width), Mlp(width))
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.layers(x)))


@torch.no_grad()
def run() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"inductor-device-assert: compiling a model with a plain `assert` for {device}")
    torch.manual_seed(0)
    model = Classifier().to(device)
    compiled = torch.compile(model, fullgraph=True)
    good = torch.randn(32, 64, device=device)
    bad = good.clone()
    bad[3, 17] = torch.nan

    print("\nA batch with one NaN:")
    try:
        compiled(bad)
    except AssertionError as error:
        print("".join(traceback.format_exception_only(error)), end="")
    else:
        raise RuntimeError("the assert did not fire")
    intact = all(buffer.isfinite().all() for buffer in model.buffers())
    print(f"BatchNorm's running statistics are still finite: {intact}")

    matches = torch.allclose(compiled(good), model(good), atol=1e-3)
    print(f"\nA good batch, in the same process, matches eager: {matches}")
