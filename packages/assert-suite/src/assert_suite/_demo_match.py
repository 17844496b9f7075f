"""The part of `assert-suite demo` that shows debug-handle-match."""

import copy
import textwrap

import torch
from debug_handle_match import compare


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.mix, self.head = (torch.nn.Linear(16, 16) for _ in range(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.embed(x).relu()
        x = self.mix(x).tanh()
        return self.head(x).softmax(-1)


def run() -> None:
    """Spoil one row of one weight, and let `compare` find the layer."""
    torch.manual_seed(0)
    model = Classifier()
    converted = copy.deepcopy(model)
    converted.mix.weight.data[3] *= 1.01
    report = compare(model, (torch.randn(8, 16),), candidate=converted, backend="eager")
    print("A converted model has one row of one weight off by 1%, and all that follows is off too.")
    print(f"debug-handle-match says:\n{textwrap.indent(str(report), '  ')}")
