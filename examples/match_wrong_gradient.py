"""Find the op behind a gradient that torch.compile gets wrong, and write a script for the report.

python examples/match_wrong_gradient.py [bug.py]      needs a C++ compiler

On the CPU, torch 2.11 to 2.16 divide the gradient of a pooling window that overhangs the input by
the wrong count. The outputs are right, so only training suffers.
"""

import sys

import torch
from debug_handle_match import compare


def features(image: torch.Tensor) -> torch.Tensor:
    pooled = torch.nn.functional.avg_pool2d(image.tanh(), 3, stride=2, ceil_mode=True)
    return pooled.sin()


torch.manual_seed(0)
report = compare(features, (torch.randn(1, 2, 4, 6, requires_grad=True),), backend="inductor")
print(report)
if report.culprits and len(sys.argv) > 1:
    report.reproduce(sys.argv[1])
